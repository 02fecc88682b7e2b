"""The Review page, which steps through uncertain segmentations and offers the tools to correct them."""

import html
from collections.abc import Callable
from functools import partial

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QInputDialog, QScrollArea

from spinetrace.analysis.review import (
    list_low_confidence_keys,
    list_warnings,
    sort_spines_by_confidence,
    sort_unchecked_by_confidence,
)
from spinetrace.core.errors import InputError
from spinetrace.core.networks.outline_inputs import CLASS_NAMES
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.tracking.confidence import REVIEW_CONFIDENCE_THRESHOLD
from spinetrace.project import edits, identity_edits, turnover_edits
from spinetrace.project.change import Change
from spinetrace.project.object_kinds import get_object_kind
from spinetrace.ui.filmstrips import Filmstrips
from spinetrace.ui.pages.page import Action, MenuEntries, Page
from spinetrace.ui.wording import format_for_window
from spinetrace.ui.workspace import Workspace

_LEGACY_VOLUMES_WARNING = (
    "The volumes are those that were saved, by an earlier photometry. Measure again replaces them all."
)
_MAX_PARTNER_COUNT = 15  # spines listed in the Swap and Merge menus


class ReviewPage(Page):
    """Shows a filmstrip for each spine, and edits segmentations, states, spines and shafts.

    Parameters
    ----------
    workspace : Workspace
        The viewer's components.
    learn_from_corrections : callable
        Trains the prior on the user's corrections, and tracks again.
    """

    def __init__(self, workspace: Workspace, learn_from_corrections: Action) -> None:
        super().__init__(workspace)
        self._visited_keys: set[tuple[int, int]] = set()
        self.count_label = self.add_label()
        self.count_label.setToolTip(
            f"Doubtful: confidence under {REVIEW_CONFIDENCE_THRESHOLD}, and neither accepted nor corrected."
        )
        self.warnings_label = self.add_label()  # napari's own notice shows one line, and fades
        self.warnings_label.setStyleSheet("color: #e8833a; padding: 0")
        self.warnings_label.setAlignment(Qt.AlignmentFlag.AlignTop)
        # Long warnings scroll, so that they leave room for eight spines.
        self._warnings_area = QScrollArea()
        self._warnings_area.setWidgetResizable(True)
        self._warnings_area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self._warnings_area.setFixedHeight(2 * self.fontMetrics().lineSpacing() + 4)
        self._warnings_area.setWidget(self.warnings_label)
        self.main_layout.addWidget(self._warnings_area)
        self.add_row(
            self.create_button(
                "Next (N)", "Go to the least confident outline that you have not seen.", self.show_next_uncertain
            ),
            self.create_button(
                "Accept (A)", "Fix this outline as it is, and go to the next doubt.", self.accept_segmentation
            ),
            self.create_button(
                "Redraw (R)",
                "Drag a line around the spine. The adjacent frames are tracked again.",
                self.start_redrawing,
            ),
            self.create_button("Paint", "Use napari's brush on this spine. E is the eraser.", self._start_painting),
        )
        self.filmstrips = Filmstrips(workspace)
        self.filmstrips.frame_clicked.connect(self.show_spine)
        self.layers.labels.spine_clicked.connect(self.filmstrips.scroll_to_spine)
        self.main_layout.addWidget(self.filmstrips, 1)
        self.mark_button = self.create_menu_button(
            "Mark", "Accept the whole spine, or overrule its state.", self._get_mark_entries
        )
        self.spine_button = self.create_menu_button(
            "Spine", "Add, delete, split, classify or exclude a spine.", self._get_spine_entries
        )
        self.swap_button = self.create_menu_button(
            "Swap", "Exchange this spine with another, from this frame on.", self._get_swap_entries
        )
        self.merge_button = self.create_menu_button(
            "Merge", "Merge another spine into this one, in all frames.", self._get_merge_entries
        )
        self.shaft_button = self.create_menu_button(
            "Shaft", "Draw the shaft, if it was detected wrongly.", self._get_shaft_entries
        )
        self.add_row(self.mark_button, self.spine_button, self.swap_button, self.merge_button, self.shaft_button)
        self.probability_checkbox = self.create_checkbox(
            "Probability", "Show each pixel's posterior probability.", self._update_probability_layer
        )
        self.shaft_checkbox = self.create_checkbox(
            "Shaft", "Show the centre lines of the shafts in this frame.", self._update_shaft_layer
        )
        self.learn_button = self.create_button(
            "Learn from corrections",
            "Train on the outlines that you drew or accepted, then track all the others again.",
            learn_from_corrections,
        )
        self.add_row(self.probability_checkbox, self.shaft_checkbox, self.learn_button)
        self.layers.shortcuts.actions |= {
            "N": self.show_next_uncertain,
            "A": self.accept_segmentation,
            "R": self.start_redrawing,
        }
        self._shaft_plane: tuple[int, int] | None = None
        workspace.document.opened.connect(self._on_opened)
        workspace.document.changed.connect(self._on_project_changed)
        workspace.navigation.changed.connect(self._on_navigated)
        self._on_opened()

    def show_next_uncertain(self) -> None:
        """Show the least confident unchecked segmentation not yet visited. After the last, start over."""
        queue = sort_unchecked_by_confidence(self.document.require_project().state)
        unvisited_keys = [key for key in queue if key not in self._visited_keys]
        if not unvisited_keys:
            self._visited_keys.clear()
        if not queue:
            self.notifier.show_status("All outlines have been checked.")
            return
        key = (unvisited_keys or queue)[0]
        self._visited_keys.add(key)
        self.show_spine(*key)

    def accept_segmentation(self) -> None:
        """Accept the selected spine's segmentation in the displayed frame, and show the next uncertain one."""
        self.document.apply_edit(
            edits.accept_segmentations, self.document.require_selected_spine(), [self.navigation.frame]
        )
        self.show_next_uncertain()

    def start_redrawing(self) -> None:
        """Activate the lasso, whose next shape replaces the selected spine's segmentation."""
        spine = self.document.require_selected_spine()
        self.layers.sketch.start_drawing("add_polygon_lasso", partial(self._apply_drawn_outline, spine))
        self.notifier.show_status(f"The next line dragged around spine {spine} replaces its outline. Esc cancels.")

    def show_spine(self, spine: int, frame: int) -> None:
        """Select a spine and zoom in on it.

        Parameters
        ----------
        spine, frame : int
            The spine's number, and the frame to display. If it is not tracked there, the view centres on its seed.
        """
        workspace = self.workspace
        project = self.document.require_project()
        self.layers.show_results()
        workspace.navigation.select_spine(spine)
        self.filmstrips.scroll_to_spine(spine)
        workspace.navigation.zoom_to_spine(project, spine, frame)
        if segmentation := project.state.segmentations.get((spine, frame)):
            workspace.notifier.show_status(
                f"Spine {spine}, frame {frame}: {segmentation.state}, confidence {segmentation.confidence:.2f}."
            )

    def _apply_drawn_outline(self, spine: int, _: Array, mask: Patch | None) -> None:
        if mask:
            self.layers.labels.activate_tool("pan_zoom")
            self.document.apply_edit(edits.redraw_masks, {(spine, self.navigation.frame): mask}, self.navigation.z)

    def _start_painting(self) -> None:
        self.document.require_selected_spine()
        self.layers.labels.activate_tool("paint")

    def _get_mark_entries(self) -> dict[str, Action]:
        apply_edit = self.document.apply_edit
        spine = self.document.require_selected_spine()
        frame = self.navigation.frame
        frame_count = len(self.document.require_project().series)
        frame_ranges = {
            "in this frame": [frame],
            "from this frame on": range(frame, frame_count),
            "up to this frame": range(frame + 1),
        }
        return {
            f"Accept spine {spine} in all frames": partial(
                apply_edit, edits.accept_segmentations, spine, range(frame_count)
            )
        } | {
            f"{state.capitalize()} {name}": partial(apply_edit, edits.mark_frames, spine, frames, state)
            for state in ("absent", "unobservable")
            for name, frames in frame_ranges.items()
        }

    def _get_spine_entries(self) -> MenuEntries:
        apply_edit = self.document.apply_edit
        spine = self.navigation.selected_spine
        state = self.document.require_project().state
        actions: dict[str, Action | MenuEntries] = {
            "Add by clicking": partial(self.layers.seeds.activate_tool, "add"),
            "Add by painting (M)": self.layers.labels.paint_new_spine,
        }
        if spine in state.seeds:
            actions[f"Split spine {spine} from this frame on"] = partial(
                apply_edit, identity_edits.split_spine, spine, self.navigation.frame
            )
            if self.document.require_project().object_kind.is_spine:
                actions[f"Class of spine {spine}"] = self._get_class_entries(spine)
            if spine in state.exclusions:
                actions[f"Include spine {spine} again"] = partial(apply_edit, edits.set_exclusion, spine, None)
            else:
                actions[f"Exclude spine {spine}…"] = self._exclude_spine
            actions[f"Delete spine {spine}"] = partial(apply_edit, edits.delete_spines, [spine])
        return actions

    def _get_class_entries(self, spine: int) -> MenuEntries:
        """Return an entry for each class, which sets it in all frames."""
        frames = range(len(self.document.require_project().series))
        set_class = partial(self.document.apply_edit, turnover_edits.set_spine_class, spine, frames)
        return {(name or "as it looks").capitalize(): partial(set_class, name) for name in (*CLASS_NAMES, None)}

    def _exclude_spine(self) -> None:
        spine = self.document.require_selected_spine()
        reason, is_accepted = QInputDialog.getText(self, "Exclude", f"Reason for excluding spine {spine}:")
        if is_accepted:
            self.document.apply_edit(edits.set_exclusion, spine, reason)

    def _get_swap_entries(self) -> MenuEntries:
        return self._get_partner_entries(identity_edits.swap_spines, self.navigation.frame)

    def _get_merge_entries(self) -> MenuEntries:
        entries = self._get_partner_entries(identity_edits.merge_spines, 0)
        if frame := self.navigation.frame:
            return {**entries, "Only from this frame on": self._get_partner_entries(identity_edits.merge_spines, frame)}
        return entries

    def _get_partner_entries(self, action: Callable[..., None], start_frame: int) -> MenuEntries:
        """Return an entry for each of the nearest spines, which applies `action` from `start_frame` on."""
        spine = self.document.require_selected_spine()
        frame = self.navigation.frame
        state = self.document.require_project().state
        heads = {number: state.segmentations.get((number, frame)) or seed for number, seed in state.seeds.items()}
        position = heads.pop(spine).position
        partners = sorted(heads, key=lambda partner: heads[partner].position.get_lateral_distance_px(position))
        return {
            f"Spine {spine} with {partner}": partial(self.document.apply_edit, action, spine, partner, start_frame)
            for partner in partners[:_MAX_PARTNER_COUNT]
        }

    def _get_shaft_entries(self) -> dict[str, Action]:
        if not self.document.require_project().object_kind.is_spine:
            raise InputError("These objects have no shaft.")
        return {
            "Redraw the shaft": partial(self._start_drawing_shaft, False),
            "Draw one more branch": partial(self._start_drawing_shaft, True),
            "Detect it automatically": partial(
                self.document.apply_edit, edits.redraw_shafts, self.navigation.frame, []
            ),
        }

    def _start_drawing_shaft(self, is_addition: bool) -> None:
        self.layers.sketch.start_drawing("add_path", partial(self._apply_drawn_shaft, is_addition))
        self.notifier.show_status("The next line dragged from end to end becomes the shaft's centre line.")

    def _apply_drawn_shaft(self, is_addition: bool, points: Array, _: Patch | None) -> None:
        """Replace this frame's centre lines with `points`, or add to them if `is_addition`."""
        frame = self.navigation.frame
        existing_lines = (
            self.document.require_project().series_model.get_centre_lines(frame, self.navigation.z)
            if is_addition
            else []
        )
        self.layers.labels.activate_tool("pan_zoom")
        self.document.apply_edit(edits.redraw_shafts, frame, [*existing_lines, points])
        self.shaft_checkbox.setChecked(True)

    def _update_probability_layer(self) -> None:
        if self.probability_checkbox.isChecked():
            self.layers.probability.show()
        else:
            self.layers.probability.hide()

    def _update_shaft_layer(self) -> None:
        if (
            not self.shaft_checkbox.isChecked()
            or self.document.project is None
            or not get_object_kind(self.document.prior).is_spine
        ):
            self.layers.shaft.hide()
            return
        series_model = self.document.project.series_model
        frame = self.navigation.frame
        self._shaft_plane = frame, self.navigation.z
        self.workspace.background.submit(
            partial(series_model.get_centre_lines, frame, self.navigation.z),
            partial(self._draw_shaft, self._shaft_plane),
        )

    def _draw_shaft(self, plane: tuple[int, int], lines: list[Array]) -> None:
        if self.shaft_checkbox.isChecked() and self.document.project and plane == self._shaft_plane:
            self.layers.shaft.draw_lines(lines, self.navigation.z)

    def _on_opened(self) -> None:
        self._visited_keys.clear()
        self.probability_checkbox.setChecked(False)
        self.shaft_checkbox.setChecked(False)
        self._on_project_changed(Change())

    def _on_project_changed(self, change: Change) -> None:
        project = self.document.project
        if project is None or not project.state.segmentations:
            self.count_label.setText("Nothing is tracked yet.")
            self._warnings_area.hide()
            self.filmstrips.set_spines([])
            return
        state = project.state
        # The rows are not reordered while tracking results arrive.
        if not state.pending or set(self.filmstrips.spines) != state.seeds.keys():
            self.filmstrips.set_spines(sort_spines_by_confidence(state))
            checked_count = sum(segmentation.is_checked for segmentation in state.segmentations.values())
            doubtful_count = len(list_low_confidence_keys(state))
            self.count_label.setText(
                f"{doubtful_count} doubtful left. {checked_count} of {len(state.segmentations)} checked."
            )
            warnings = list_warnings(state, project.series)
            if state.has_legacy_measurements:
                warnings.insert(0, _LEGACY_VOLUMES_WARNING)
            warnings_text = "\n".join(map(format_for_window, warnings))
            self.warnings_label.setText(self.workspace.blinding.redact_times(warnings_text))
            self.warnings_label.setToolTip(f"<p>{html.escape(self.warnings_label.text())}</p>")
            self._warnings_area.setVisible(bool(self.warnings_label.text()))
        if change.drawn_shafts or change.added_shafts:
            self._update_shaft_layer()
        self.filmstrips.repaint_rows()

    def _on_navigated(self) -> None:
        self.filmstrips.follow_selection()
        self.filmstrips.repaint_rows()
        if (self.navigation.frame, self.navigation.z) != self._shaft_plane:
            self._update_shaft_layer()
