"""Shows how the selected spine's volume was computed, with controls for its reference segment."""

from copy import copy
from functools import partial
from typing import Any

from spinetrace.analysis.aperture_overlay import ApertureOverlay, compute_aperture_overlay
from spinetrace.core.errors import InputError
from spinetrace.core.image.segmentation import Seed
from spinetrace.plotting.photometry_plot import describe_photometry
from spinetrace.project import edits
from spinetrace.ui.background import create_single_shot_timer
from spinetrace.ui.pages.page import Action, Page
from spinetrace.ui.workspace import Workspace

_OVERLAY_DELAY_MS = 150  # debounces the overlay, so that dragging the slider computes none


class VolumePanel(Page):
    """Displays the photometry of the selected spine, and overlays its aperture and reference on the canvas.

    Parameters
    ----------
    workspace : Workspace
        Supplies the project and the selection.
    """

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.main_layout.setContentsMargins(4, 0, 4, 0)
        self.formula_label = self.add_label()
        self.formula_label.setMinimumHeight(2 * self.fontMetrics().lineSpacing())  # keeps the layout stable
        self.summed_checkbox = self.create_checkbox(
            "Summed fluorescence",
            "In blue: the weights on the head, under which the background is taken too, and the reference segment.",
            self._on_changed,
        )
        self.reference_button = self.create_menu_button(
            "Reference",
            "The segment of shaft whose fluorescence normalizes the spine's.",
            self._build_reference_actions,
        )
        self.measure_button = self.create_button(
            "Measure again",
            "These numbers are from an earlier photometry. Outlines and edits stay, and Undo brings the numbers back.",
            partial(workspace.document.apply_edit, edits.remeasure_spines),
        )
        self.measure_button.setStyleSheet("color: #e8833a")
        self.add_row(self.summed_checkbox, self.reference_button, self.measure_button)
        self._overlay_key: tuple[Any, ...] | None = None
        """Spine number, frame index and segmentation whose aperture overlay is to be displayed."""
        self._is_computing_overlay = False
        self._overlay_timer = create_single_shot_timer(self, self._compute_overlay)
        for signal in (workspace.document.opened, workspace.document.changed):
            signal.connect(self._on_changed)
        workspace.navigation.changed.connect(self._update_panel)
        self.summed_checkbox.setChecked(True)

    def showEvent(self, event: Any) -> None:  # noqa: N802
        """Update the text and the overlay."""
        self._on_changed()

    def hideEvent(self, event: Any) -> None:  # noqa: N802
        """Remove the overlay from the canvas."""
        self.notifier.make_slot(self._update_panel)()

    def _build_reference_actions(self) -> dict[str, Action]:
        spine = self.document.require_selected_spine()
        project = self.document.require_project()
        actions: dict[str, Action] = {
            f"Choose for spine {spine}, by a click": partial(self._request_reference_position, [spine]),
            "Choose for all spines, by a click": partial(self._request_reference_position, project.spines),
        }
        for name, spines in {f"spine {spine}": [spine], "all spines": project.spines}.items():
            if manual_spines := [number for number in spines if number in project.state.references]:
                actions[f"Automatic for {name}"] = partial(
                    self.document.apply_edit, edits.set_reference, manual_spines, None
                )
        return actions

    def _request_reference_position(self, spines: list[int]) -> None:
        """Make the next click on the canvas set the centre of the reference segment of `spines`."""
        workspace = self.workspace
        project = self.document.require_project()
        if project.state.has_legacy_measurements:
            raise InputError("These numbers are from an earlier photometry. Press Measure again first.")

        def set_reference_at(y: float, x: float) -> None:
            reference_seed = Seed(
                workspace.navigation.frame, project.series.make_position(y, x, workspace.navigation.z)
            )
            workspace.document.apply_edit(edits.set_reference, spines, reference_seed)

        self.summed_checkbox.setChecked(True)
        self.layers.labels.capture_click(set_reference_at)
        workspace.notifier.show_status("The next click on the shaft sets the middle of the reference segment.")

    def _on_changed(self, *_: Any) -> None:
        project = self.document.project
        is_idle = project is not None and not project.state.pending
        self.measure_button.setVisible(bool(project and is_idle and project.state.has_legacy_measurements))
        self._update_panel()

    def _update_panel(self) -> None:
        project = self.document.project
        spine = self.navigation.selected_spine
        frame = self.navigation.frame
        overlay_key = None
        description = ""
        has_spines = project is not None and project.object_kind.is_spine
        if project and has_spines and spine in project.state.seeds and spine and self.isVisible():
            segmentation = project.state.segmentations.get((spine, frame))
            is_idle = not project.state.pending
            description = describe_photometry(project, spine, frame) if is_idle else "Measuring…"
            if segmentation and not segmentation.legacy_measurement and is_idle and self.summed_checkbox.isChecked():
                overlay_key = spine, frame, segmentation
        self.formula_label.setText(description)
        self.setEnabled(has_spines)
        if overlay_key != self._overlay_key:
            self._overlay_key = overlay_key
            self.layers.aperture_overlay.clear_lines()
            self._overlay_timer.start(_OVERLAY_DELAY_MS)

    def _compute_overlay(self) -> None:
        """Compute the overlay in a worker thread from a snapshot of the project, unless one is being computed."""
        project = self.document.project
        overlay_key = self._overlay_key
        if project and overlay_key and not self._is_computing_overlay:
            self._is_computing_overlay = True
            project.series_model  # noqa: B018 (created now, so that the snapshot shares it)
            snapshot = copy(project)
            snapshot.state = project.state.copy()
            task = partial(compute_aperture_overlay, snapshot, *overlay_key[:2])
            self.workspace.background.submit(
                task, partial(self._draw_overlay, overlay_key), partial(self._finish_overlay, overlay_key)
            )

    def _draw_overlay(self, overlay_key: tuple[Any, ...], overlay: ApertureOverlay | None) -> None:
        if overlay and overlay_key == self._overlay_key and self.document.project:
            self.layers.aperture_overlay.draw_lines(
                [*overlay.weight_contours_px, overlay.reference_line_px], overlay_key[2].position.optional_z_slices
            )

    def _finish_overlay(self, overlay_key: tuple[Any, ...]) -> None:
        self._is_computing_overlay = False
        if overlay_key != self._overlay_key:
            self._compute_overlay()
