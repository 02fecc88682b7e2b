"""The Days page, for reviewing spine gains and losses: the table of spines by session, and the edits to it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QPushButton, QTabWidget

from spinetrace.core.errors import InputError
from spinetrace.core.image.segmentation import Seed
from spinetrace.core.networks.outline_inputs import CLASS_NAMES
from spinetrace.project import edits, turnover_edits
from spinetrace.ui.days.panel_container import PanelContainer
from spinetrace.ui.days.panels import PanelClick
from spinetrace.ui.days.scoring_form import ScoringForm
from spinetrace.ui.days.segment_form import SegmentForm
from spinetrace.ui.days.table import SpinesTable
from spinetrace.ui.days.view_model import DaysOverview, DaysViewModel
from spinetrace.ui.pages.page import Action, Page
from spinetrace.ui.workspace import Workspace


class DaysPage(Page):
    """Page with guided scoring, and an editable table of all days. Its panels replace napari's canvas.

    Parameters
    ----------
    workspace : Workspace
        Supplies the project and the selection.

    Attributes
    ----------
    buttons_by_key
        Buttons by their keyboard shortcut.
    """

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.view_model = DaysViewModel(workspace, self)
        self.panel_container = PanelContainer(workspace, self.view_model)
        self.panels = self.panel_container.panels
        self.destroyed.connect(self.panel_container.deleteLater)
        self._click_handler: Callable[[PanelClick], None] | None = None
        """Receives the next click in place of the default handling."""
        self._fitted_view_key: tuple[Any, ...] = ()
        self.segment_form = SegmentForm(workspace, self._request_endpoints)
        self.add_row(self.segment_form)
        self.summary_label = self.add_label()
        self.table = SpinesTable()
        self.scoring_form = ScoringForm(workspace, self.view_model, self.panel_container, self._request_endpoints)
        self._table_page = Page(workspace)
        self._table_page.main_layout.setContentsMargins(0, 0, 0, 0)
        self._table_page.main_layout.addWidget(self.table, 1)
        self.mode_tabs = QTabWidget()
        self.mode_tabs.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.mode_tabs.addTab(self.scoring_form, "Guided scoring")
        self.mode_tabs.addTab(self._table_page, "All days")
        self.main_layout.addWidget(self.mode_tabs, 1)
        self.prompt_label = self.add_label()
        self.prompt_label.setStyleSheet("font-weight: bold")
        self.buttons_by_key: dict[str, QPushButton] = {}
        self._add_actions()
        self.panels.clicked.connect(lambda click: self.notifier.make_slot(partial(self._on_click, click))())
        self.table.cell_clicked.connect(lambda *cell: self.notifier.make_slot(partial(self.show_spine, *cell))())
        self.segment_form.segment_requested.connect(self.panel_container.show_overview)
        self.view_model.overview_updated.connect(self._update_widgets)
        self.mode_tabs.currentChanged.connect(self._select_view)
        self.scoring_form.step_changed.connect(self._select_view)
        workspace.document.opened.connect(self._on_opened)
        workspace.document.changed.connect(self._refresh_if_visible)

    @property
    def is_guided(self) -> bool:
        """Whether guided scoring is shown, rather than the table and its edits."""
        return self.mode_tabs.currentWidget() is self.scoring_form

    def show_spine(self, spine: int, frame: int) -> None:
        """Select a spine, and zoom all panels to it.

        Parameters
        ----------
        spine : int
            Spine number.
        frame : int
            Index of the frame to select. A negative value keeps the selected frame.
        """
        table = self._require_overview().table
        if frame < 0:
            frame = self.panels.selected_frame
        row = table.spines.index(spine)
        # Use the position in the nearest frame, preferring those in which the spine is present.
        costs = np.abs(np.arange(len(table.states[row])) - frame) + 1000 * (table.states[row] != "present")
        nearest_frame = np.where(np.isnan(table.positions_grid[row, :, 0]), np.inf, costs).argmin()
        self.panel_container.zoom_to_position(table.positions_grid[row, nearest_frame])
        self._set_selection(spine, frame)

    def showEvent(self, event: Any) -> None:  # noqa: N802
        """Replace napari's canvas with the panels. Events from the window system are ignored."""
        super().showEvent(event)
        if not event.spontaneous():
            self.panel_container.cover_canvas(self)
            self._set_selection(self.navigation.selected_spine, self.navigation.frame)
            self._refresh_if_visible()

    def hideEvent(self, event: Any) -> None:  # noqa: N802
        """Restore napari's canvas at the selected frame and the selected spine's slice."""
        super().hideEvent(event)
        if not event.spontaneous() and not self.workspace.is_closed:
            self.panel_container.uncover_canvas()
            if project := self.document.project:
                segmentation = project.state.segmentations.get(
                    (self.navigation.selected_spine or 0, self.panels.selected_frame)
                )
                self.navigation.show_frame(
                    self.panels.selected_frame, segmentation.position.optional_z_slices if segmentation else None
                )

    def _add_actions(self) -> None:
        """Create the edit buttons and register the keyboard shortcuts."""

        def bind_to_selection(action: Callable[..., Any], *arguments: Any) -> Action:
            return lambda: self._apply_edit(action, self._require_spine(), self.panels.selected_frame, *arguments)

        rows: list[list[tuple[str, str, str, Action]]] = [
            [
                (
                    "New",
                    "G",
                    "Gained: it is first there on this day.",
                    bind_to_selection(turnover_edits.mark_spine_new),
                ),
                ("Lost", "L", "It is gone from this day on.", bind_to_selection(turnover_edits.mark_spine_lost)),
                (
                    "Unobservable",
                    "O",
                    "This day does not show it.",
                    bind_to_selection(turnover_edits.set_spine_state, "unobservable"),
                ),
            ],
            [
                (
                    "Present",
                    "P",
                    "It is there on this day.",
                    bind_to_selection(turnover_edits.set_spine_state, "present"),
                ),
                (
                    "Absent",
                    "B",
                    "It is not there on this day alone.",
                    bind_to_selection(turnover_edits.set_spine_state, "absent"),
                ),
                ("Remove", "Del", "It is no spine, on any day.", self._delete_spine),
            ],
            [
                ("Link", "K", "Click the same spine on another day. Or just shift-click it.", self._request_link),
                (
                    "Unlink",
                    "U",
                    "From this day on it is another spine.",
                    bind_to_selection(turnover_edits.unlink_spine),
                ),
                ("Add", "M", "Click the head of a missed spine. Or just double-click it.", self._request_missed_spine),
            ],
        ]
        self.class_button = self.create_menu_button("Class", "Overrule the spine's class.", self._build_class_actions)
        for row in rows:
            for text, key, tooltip, action in row:
                self.buttons_by_key[key] = self.create_button(f"{text} ({key})", tooltip, action)
                self.buttons_by_key[key].pressed.connect(self.panels.setFocus)
                self.panels.key_handlers[key] = self.notifier.make_slot(action)
            self._table_page.add_row(*(self.buttons_by_key[key] for _, key, *_ in row))
        self.buttons_by_key["A"] = self.create_button(
            "Confirm (A)", "Its state on this day is right.", self._confirm_state
        )
        self._table_page.add_row(self.buttons_by_key["A"], self.class_button)
        key_actions: dict[str, Action] = {
            "A": self._confirm_state,
            "Return": self._complete_step,
            "Enter": self._complete_step,
            "Ctrl+Z": self.document.undo,
            "Ctrl+Shift+Z": self.document.redo,
            "Backspace": self._delete_spine,
            "W": self.panel_container.show_overview,
            "H": self.panel_container.markers_checkbox.toggle,
            "Esc": lambda: self._set_selection(self.navigation.selected_spine, self.panels.selected_frame),
            "PgUp": partial(self.panel_container.shift_slice_range, -1),
            "PgDown": partial(self.panel_container.shift_slice_range, 1),
        }
        arrow_offsets = {"Left": (0, -1), "Right": (0, 1), "Up": (-1, 0), "Down": (1, 0)}
        key_actions |= {key: partial(self._move_selection, *offsets) for key, offsets in arrow_offsets.items()}
        self.panels.key_handlers |= {key: self.notifier.make_slot(action) for key, action in key_actions.items()}

    def _require_overview(self) -> DaysOverview:
        if self.view_model.overview is None:
            raise InputError(self.view_model.unavailable_reason)
        return self.view_model.overview

    def _require_spine(self) -> int:
        self._require_overview()
        if self.navigation.selected_spine not in self.document.require_project().state.seeds:
            raise InputError("Choose a spine first: click its marker, or its row in the table.")
        return self.document.require_selected_spine()

    def _apply_edit(self, action: Callable[..., Any], *arguments: Any, frame: int | None = None) -> None:
        """Apply the edit `action`. If it returns a spine number, select that spine."""
        spine = self.document.apply_edit(action, *arguments) or self.navigation.selected_spine
        self._set_selection(spine, self.panels.selected_frame if frame is None else frame)

    def _confirm_state(self) -> None:
        self._apply_edit(turnover_edits.confirm_states, self._require_spine(), [self.panels.selected_frame])

    def _complete_step(self) -> None:
        if self.is_guided:
            self.scoring_form.complete_step()

    def _select_view(self, *_: Any) -> None:
        """Show the step's cards in guided scoring, unless it has none or a click in the panels is awaited."""
        step = self.scoring_form.step
        has_cards = step is not None and step.kind in ("questions", "day")
        if self.isVisible():
            self.panel_container.select_view(is_scoring=self.is_guided and has_cards and not self._click_handler)
        self._update_prompt()

    def _delete_spine(self) -> None:
        self._apply_edit(edits.delete_spines, [self._require_spine()])

    def _build_class_actions(self) -> dict[str, Action]:
        spine = self._require_spine()
        all_frames = range(len(self.document.require_project().series))
        return {
            f"{(class_name or 'as it looks').capitalize()}, {scope_text}": partial(
                self._apply_edit, turnover_edits.set_spine_class, spine, frames, class_name
            )
            for scope_text, frames in (("on every day", all_frames), ("on this day", [self.panels.selected_frame]))
            for class_name in (*CLASS_NAMES, None)
        }

    def _move_selection(self, row_offset: int, frame_offset: int) -> None:
        frame = int(np.clip(self.panels.selected_frame + frame_offset, 0, max(len(self.panels.titles) - 1, 0)))
        model = self.table.table_model
        current_row = model.get_cell_index(self.navigation.selected_spine, 0).row()
        target_index = model.index(current_row + row_offset, 0)
        if row_offset and target_index.isValid():
            self.show_spine(model.get_spine(target_index), frame)
        else:
            self._set_selection(self.navigation.selected_spine, frame)

    def _request_click(self, on_click: Callable[[PanelClick], None], prompt: str) -> None:
        """Display `prompt`, and route the next click in a panel to `on_click`."""
        self._require_overview()
        self._click_handler = on_click
        self.prompt_label.setText(f"{prompt} Esc cancels.")
        self.panels.setCursor(Qt.CursorShape.CrossCursor)
        self._select_view()

    def _request_link(self) -> None:
        self._request_click(self._link_to_click, f"Click spine {self._require_spine()} on another day.")

    def _request_missed_spine(self) -> None:
        self._request_click(self._add_spine_at_click, "Click the head of the missed spine.")

    def _request_endpoints(self) -> None:
        def on_first_click(click: PanelClick) -> None:
            self._request_click(partial(on_second_click, click.seed), "Click the other end.")
            self.panels.highlighted_seeds = [click.seed]
            self.panels.update()

        def on_second_click(first_seed: Seed, click: PanelClick) -> None:
            self._set_selection(self.navigation.selected_spine, self.panels.selected_frame)
            self.segment_form.add_segment(first_seed, click.seed)

        self._request_click(on_first_click, "Click one end of the dendritic segment, on the shaft.")

    def _link_to_click(self, click: PanelClick) -> None:
        """Link the selected spine to the clicked one, or else set its position in the clicked frame."""
        spine = self._require_spine()
        frame = click.seed.frame
        segmentations = self.document.require_project().state.segmentations
        present_frames = [
            other_frame
            for (other_spine, other_frame), segmentation in segmentations.items()
            if other_spine == spine and segmentation.state == "present" and other_frame != frame
        ]
        if click.spine and click.is_present and click.spine != spine and present_frames:
            source_frame = min(
                present_frames, key=lambda index: (index != self.panels.selected_frame, abs(index - frame))
            )
            self._apply_edit(turnover_edits.link_spines, (spine, source_frame), (click.spine, frame), frame=frame)
        else:
            self._apply_edit(turnover_edits.set_spine_position, spine, click.seed, frame=frame)

    def _add_spine_at_click(self, click: PanelClick) -> None:
        self._apply_edit(turnover_edits.add_missed_spine, click.seed, frame=click.seed.frame)

    def _on_click(self, click: PanelClick) -> None:
        if self._click_handler:
            self._click_handler(click)
        elif click.gesture == "shift":
            self._link_to_click(click)
        elif click.gesture == "double" and click.spine and click.is_present:
            self.show_spine(click.spine, click.seed.frame)
        elif click.gesture == "double":
            self._add_spine_at_click(click)
        else:
            self._set_selection(click.spine or self.navigation.selected_spine, click.seed.frame)

    def _set_selection(self, spine: int | None, frame: int) -> None:
        """Select a spine and a frame in the panels and the table, and cancel any pending click request."""
        self._click_handler = None
        self.navigation.select_spine(spine)
        panels = self.panels
        panels.selected_spine = spine
        panels.selected_frame = frame
        panels.highlighted_seeds = []
        panels.unsetCursor()
        panels.update()
        self.table.select_cell(spine, frame)
        self._select_view()

    def _update_prompt(self) -> None:
        """Describe the selected spine, unless a click is awaited or guided scoring is shown."""
        overview = self.view_model.overview
        spine = self.panels.selected_spine
        frame = self.panels.selected_frame
        if self._click_handler:
            return
        if overview and spine and spine in (table := overview.table).spines and not self.is_guided:
            row = table.spines.index(spine)
            description = (
                f"not counted ({table.uncounted_reasons[row]})"
                if table.uncounted_reasons[row]
                else table.fates[row] or "never present"
            )
            state_and_class = (table.states[row, frame], table.get_column("class")[row, frame])
            labels = [label for label in state_and_class if label == label]  # drops NaN
            self.prompt_label.setText(
                f"Spine {spine}: {description}. {self.panels.titles[frame]}: {', '.join(labels) or 'not tracked'}."
            )
        else:
            self.prompt_label.setText("")

    def _on_opened(self) -> None:
        self.view_model.clear_cache()
        self._set_selection(self.navigation.selected_spine, 0)
        self._refresh_if_visible()

    def _refresh_if_visible(self, *_: Any) -> None:
        if self.isVisible():
            self.view_model.refresh_overview()
            self.scoring_form.update_step()

    def _update_widgets(self) -> None:
        """Display the latest overview. Refit the view only if the registration or the segments have changed."""
        overview = self.view_model.overview
        self.panels.titles = (
            _format_frame_titles(overview, is_blind=bool(self.workspace.blinding.alias)) if overview else []
        )
        scroll_bar = self.table.verticalScrollBar()
        scroll_position = scroll_bar.value() if scroll_bar else 0
        self.table.table_model.set_overview(overview, self.panels.titles)
        if scroll_bar:
            scroll_bar.setValue(scroll_position)
        self.table.select_cell(self.panels.selected_spine, self.panels.selected_frame)
        self.panels.update()
        self.scoring_form.update_step()
        if overview is None:
            self.summary_label.setText(self.view_model.unavailable_reason)
            self._fitted_view_key = ()
            return
        is_tracked = bool(overview.table.result.state.segmentations)
        self.summary_label.setText(overview.summary if is_tracked else "Nothing is tracked yet.")
        if (view_key := (overview.registered_days, *overview.table.result.stretches.values())) != self._fitted_view_key:
            self._fitted_view_key = view_key
            self.panel_container.show_overview()


def _format_frame_titles(overview: DaysOverview, *, is_blind: bool) -> list[str]:
    """Return a title for each frame. A blind review uses frame indices, because dates could reveal the group."""
    result = overview.table.result
    if is_blind or not result.series.session_starts:
        return [f"Frame {frame}" for frame in range(len(result.series))]
    return [result.time_axis.format_frame_title(frame) for frame in range(len(result.series))]
