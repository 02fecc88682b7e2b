"""The Track page, which starts the tracker and edits its settings."""

from dataclasses import replace
from typing import Any

from qtpy.QtWidgets import QLabel, QSpinBox
from superqt.utils import signals_blocked

from spinetrace.core.settings import Settings
from spinetrace.project.project import MAX_SPINE_NUMBER, Project
from spinetrace.ui.forms import create_collapsible, create_settings_form, update_settings_form
from spinetrace.ui.pages.page import Page
from spinetrace.ui.workspace import Workspace


class TrackPage(Page):
    """Starts tracking, and offers the settings, the landmarks and the animation of the curve evolution.

    Parameters
    ----------
    workspace : Workspace
        The viewer's components.
    """

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.track_button = self.create_primary_button(
            "Track", "Track every spine through all frames. Outlines that you drew or accepted stay.", self.track_spines
        )
        self.add_row(self.track_button)
        self.evolution_checkbox = self.create_checkbox(
            "Show evolution",
            "Zoom to one spine and play each step of its curve, then its particles. This slows the run.",
            self._zoom_to_animated_spine,
        )
        self.spine_box = QSpinBox()
        self.spine_box.setRange(1, MAX_SPINE_NUMBER)
        self.spine_box.setToolTip("The selected spine. Clicking its outline selects it too.")
        self.spine_box.valueChanged.connect(self._select_spine)
        self.add_row(self.evolution_checkbox, QLabel("of spine"), self.spine_box)
        landmarks_button = self.create_button(
            "Landmarks", "Click corresponding points in each frame, to guide the registration.", self._start_landmarks
        )
        self.add_row(QLabel("If registration fails:"), landmarks_button)
        self.settings_form = create_settings_form(Settings, self._change_setting)
        self.add_row(create_collapsible(self.settings_form, "The defaults suit most two-photon series."))
        self.main_layout.addStretch()
        for signal in (
            workspace.document.opened,
            workspace.document.changed,
            workspace.navigation.changed,
            workspace.runner.progressed,
        ):
            signal.connect(self._update_controls)
        self._update_controls()

    def track_spines(self) -> None:
        """Start tracking every spine through all frames. Drawn and accepted segmentations are kept."""
        self.layers.watcher.reload_if_pixels_changed()
        workspace = self.workspace
        workspace.document.require_project().series.require_signal()
        self.layers.show_results()
        self.layers.seeds.hide()
        workspace.runner.is_tracking_all = bool(workspace.document.require_project().state.seeds)
        self._zoom_to_animated_spine()
        workspace.document.apply_edit(Project.track_all_spines)

    def _start_landmarks(self) -> None:
        self.layers.landmarks.activate_tool("add")
        self.notifier.show_status(
            "Each click now adds a landmark. Registration needs the same two or more, in the same order, in each frame."
        )

    def _change_setting(self, name: str, value: Any) -> None:
        with self.notifier.catch_input_errors():
            self.document.configure(settings=replace(self.document.settings, **{name: value}))

    def _select_spine(self, spine: int) -> None:
        self.navigation.select_spine(spine)
        self._zoom_to_animated_spine()

    def _zoom_to_animated_spine(self) -> None:
        self._update_animated_spine()
        project = self.document.project
        spine = self.workspace.runner.animated_spine
        if project and spine is not None and spine in project.state.seeds:
            self.navigation.zoom_to_spine(project, spine, project.state.seeds[spine].frame)

    def _update_animated_spine(self) -> None:
        self.workspace.runner.animated_spine = self.spine_box.value() if self.evolution_checkbox.isChecked() else None
        if not self.evolution_checkbox.isChecked():
            self.layers.evolution.hide()

    def _update_controls(self, *_: Any) -> None:
        workspace = self.workspace
        self.track_button.setEnabled(not workspace.runner.is_tracking_all)
        project = workspace.document.project
        first_spine = min(project.state.seeds, default=1) if project else 1
        with signals_blocked(self.spine_box):
            self.spine_box.setValue(workspace.navigation.selected_spine or first_spine)
        update_settings_form(self.settings_form, workspace.document.settings)
        self._update_animated_spine()
