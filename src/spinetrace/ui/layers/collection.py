"""All layers of the open project, and the events that update them."""

import warnings
from functools import partial
from typing import Any

from qtpy.QtCore import QObject

from spinetrace.project.change import Change
from spinetrace.project.project import Project
from spinetrace.ui.background import create_single_shot_timer
from spinetrace.ui.image_layer_watcher import ImageLayerWatcher
from spinetrace.ui.layers.base import ProjectLayer
from spinetrace.ui.layers.images import ChannelLayer, CorrectedImageLayer, ProbabilityLayer
from spinetrace.ui.layers.labels import LabelsLayer
from spinetrace.ui.layers.landmarks import LandmarksLayer
from spinetrace.ui.layers.lines import EvolutionLayer, LinesLayer
from spinetrace.ui.layers.preview import PreviewLayer
from spinetrace.ui.layers.rings import RingsLayer
from spinetrace.ui.layers.scene import SceneController
from spinetrace.ui.layers.seeds import SeedsLayer
from spinetrace.ui.layers.sketch import SketchLayer
from spinetrace.ui.layers.spine_numbers import SpineNumbersLayer
from spinetrace.ui.shortcuts import POINT_KEYS, REVIEW_KEYS, Shortcuts
from spinetrace.ui.workspace import Workspace

_CAMERA_DELAY_MS = 120


class ProjectLayers(QObject):
    """Holds one `ProjectLayer` of each kind, and updates them when the project or the view changes.

    Attributes
    ----------
    scene : SceneController
        Holds the layers of the tree and of the 3D view.
    shortcuts : Shortcuts
        The keys that are bound on these layers.
    watcher : ImageLayerWatcher
        Follows the user's changes to the image layer.
    """

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._workspace = workspace
        self._viewer = workspace.viewer
        self._displayed_project: Project | None = None
        self.labels = LabelsLayer(workspace)
        self.seeds = SeedsLayer(workspace)
        self.landmarks = LandmarksLayer(workspace)
        self.sketch = SketchLayer(workspace)
        self.rings = RingsLayer(workspace)
        self.numbers = SpineNumbersLayer(workspace)
        self.corrected_image = CorrectedImageLayer(workspace)
        self.probability = ProbabilityLayer(workspace)
        self.shaft = LinesLayer(workspace, "Shaft", "cyan", width_um=0.04)
        self.aperture_overlay = LinesLayer(workspace, "Summed", "#2a8cff", width_um=0.05)
        self.preview = PreviewLayer(workspace)
        self.evolution = EvolutionLayer(workspace)
        self.scene = SceneController(workspace, self.labels)
        self._channels: list[ChannelLayer] = []
        self.watcher = ImageLayerWatcher(workspace)
        self.shortcuts = Shortcuts(workspace, self._is_project_layer)
        # Text is slow to set, so the overlays are updated after the image and the outlines are drawn.
        self._overlay_timer = create_single_shot_timer(self, self._update_overlays)
        # The 3D view should show solid spines, but napari warns before a plugin can turn the contours off.
        warnings.filterwarnings("ignore", "Contours are not displayed during 3D rendering")
        self._connect_shortcuts()
        self._connect_events()

    @classmethod
    def for_workspace(cls, workspace: Workspace) -> ProjectLayers:
        """Return the layers of `workspace`, creating them on the first call."""
        return workspace.findChild(cls) or cls(workspace)

    def get_user_layers(self, *layer_types: type) -> list[Any]:
        """Return the viewer's layers, other than those that display the project.

        Parameters
        ----------
        *layer_types : type
            The napari layer classes to include.
        """
        return [layer for layer in self._viewer.layers if isinstance(layer, layer_types) and not self._has_layer(layer)]

    def show_results(self) -> None:
        """Show the image, the outlines and their numbers, and let clicks select spines."""
        self._workspace.document.require_project()
        image = self._workspace.display.layer
        if image not in self._viewer.layers:
            self._viewer.layers.insert(0, image)
        self.numbers.show()
        self._activate_selection_tool()

    def update_corrected_image(self) -> None:
        """Show the corrected pixels, on which the outlines lie, if a correction has moved any."""
        series = self._workspace.document.require_project().series
        is_corrected = any(record.has_moved_pixels for record in series.corrector.records.values())
        if is_corrected:
            self.corrected_image.display_series(series)
        else:
            self.corrected_image.remove()
        for channel_layer in self._channels:
            channel_layer.display_series(series, is_corrected=is_corrected)

    def cancel_tool(self) -> None:
        """Discard an unfinished sketch or a captured click, and return to selecting spines."""
        active_layer = self._viewer.layers.selection.active
        was_drawing = active_layer is not None and active_layer.mode != "pan_zoom"
        had_tool = was_drawing or self.labels.click_handler is not None
        self.sketch.cancel_drawing()
        if active_layer is not None:
            active_layer.mode = "pan_zoom"
        self._activate_selection_tool()
        if had_tool:
            self._workspace.notifier.show_status("Tool cancelled. A click now selects a spine.")

    def _activate_selection_tool(self) -> None:
        """Activate the layer whose clicks select spines: the surface in the 3D view, and otherwise the labels."""
        (self.labels if self.scene.surface.layer is None else self.scene.surface).activate_tool("pan_zoom")

    @property
    def _members(self) -> list[ProjectLayer]:
        editable_layers = self.labels, self.seeds, self.landmarks, self.sketch
        overlays = self.rings, self.numbers, self.shaft, self.aperture_overlay, self.preview, self.evolution
        scene_layers = self.scene.projection, self.scene.surface, self.scene.tree, self.scene.branch_numbers
        return [self.corrected_image, *self._channels, self.probability, *editable_layers, *overlays, *scene_layers]

    def _connect_shortcuts(self) -> None:
        self.shortcuts.actions |= {"M": self.labels.paint_new_spine, "Escape": self.cancel_tool}
        for member in (self.labels, self.sketch, self.scene.surface):
            member.added.connect(partial(self.shortcuts.bind_keys, member, REVIEW_KEYS))
        for points in (self.seeds, self.landmarks):
            points.added.connect(partial(self.shortcuts.bind_keys, points, POINT_KEYS))
        self.labels.added.connect(lambda: self.shortcuts.connect_new_label_button(self.labels.layer))

    def _connect_events(self) -> None:
        workspace = self._workspace
        for member in self._members:
            member.added.connect(self._schedule_overlay_update)
            member.visibility_changed.connect(self._on_view_changed)
            member.tool_activated.connect(self.labels.cancel_click_capture)
        self.scene.surface.spine_clicked.connect(self.labels.spine_clicked)
        for signal in (self.rings.seeds_registered, self.numbers.outdated, self.preview.computed):
            signal.connect(self._schedule_overlay_update)
        self._viewer.layers.events.removed.connect(self._schedule_overlay_update)
        self.watcher.image_moved.connect(self._align_layers)
        self._viewer.dims.events.ndisplay.connect(self._on_view_changed)
        self._viewer.dims.events.order.connect(self._on_view_changed)
        self._viewer.scene.camera.events.zoom.connect(self._on_camera_moved)
        self._viewer.scene.camera.events.center.connect(self._on_camera_moved)
        workspace.dock_state.changed.connect(self._on_dock_toggled)
        workspace.document.opened.connect(self._on_opened)
        workspace.document.changed.connect(self._on_project_changed)
        workspace.navigation.changed.connect(self.preview.update_points)  # at once, since a click waits for it
        workspace.navigation.changed.connect(self._on_view_changed)
        workspace.runner.curves_evolved.connect(self._on_curves_evolved)
        workspace.runner.progressed.connect(self._on_runner_progressed)

    def _has_layer(self, layer: Any) -> bool:
        return any(member.has_layer(layer) for member in self._members)

    def _is_project_layer(self, layer: Any) -> bool:
        """Return whether `layer` shows the project or its image."""
        display = self._workspace.display
        is_source_layer = display.layer_source is not None and layer is display.layer_source.layer
        return layer is display.layer or is_source_layer or self._has_layer(layer)

    def _on_dock_toggled(self, is_open: bool) -> None:
        """Lock the layers while the dock is closed, as their edits would be saved with no way to undo them."""
        self.labels.cancel_click_capture()
        self.sketch.cancel_drawing()
        for member in self._members:
            if member.is_editable and member.layer is not None:
                member.layer.editable = is_open

    def _on_opened(self) -> None:
        project = self._workspace.document.project
        if project is not self._displayed_project:
            self._displayed_project = project
            for member in self._members:
                member.remove()
            self._channels.clear()
            if project:
                self._show_initial_layers(project)
        self._align_layers()

    def _show_initial_layers(self, project: Project) -> None:
        layer_source = self._workspace.display.layer_source
        if layer_source and layer_source.layer is None:  # a layer of the user's shows its channels already
            self._channels = [ChannelLayer(self._workspace, channel) for channel in project.series.other_channels]
        for channel_layer in self._channels:
            channel_layer.show()
        if project.object_kind.is_spine:
            self.aperture_overlay.show()  # in advance, since creating a layer blocks the window
        self.show_results()
        if project.series.is_stack or len(project.series) > 1:
            self.rings.show()
        self.seeds.show().visible = not project.state.segmentations

    def _align_layers(self) -> None:
        for member in self._members:
            member.align_to_image()

    def _on_project_changed(self, change: Change) -> None:
        frame = self._workspace.navigation.frame
        if change.landmarks:
            self.landmarks.update_points()
        if change.seeds:
            self.seeds.update_points()
        if change.seeds or any(changed_frame == frame for _, changed_frame in change.segmentations):
            self.labels.redraw()
            self.probability.redraw()
        self._schedule_overlay_update()

    def _on_view_changed(self) -> None:
        self._schedule_overlay_update()
        self.labels.update_selected_label()

    def _on_camera_moved(self) -> None:
        """Place the numbers again once the camera stops, since their size on the screen is fixed."""
        if not self._workspace.is_closed and not (
            self._overlay_timer.isActive() and self._overlay_timer.interval() == 0
        ):
            self._overlay_timer.start(_CAMERA_DELAY_MS)

    def _on_runner_progressed(self) -> None:
        if not self._workspace.runner.is_running:
            self.evolution.hide()
            self._schedule_overlay_update()

    def _on_curves_evolved(self, frame: int, curves: list[Any]) -> None:
        if self.labels.layer is not None:
            self.evolution.show_curves(frame, curves)

    def _schedule_overlay_update(self) -> None:
        self._overlay_timer.start(0)

    def _update_overlays(self) -> None:
        project = self._workspace.document.project
        if project is None or self._workspace.is_closed:
            return
        out_of_view_seeds = self.seeds.get_out_of_view_seeds(project)
        self.rings.update_points(project, out_of_view_seeds)
        if self.scene.projection.is_visible:
            self.numbers.clear_points()  # those of the covered slice could protrude beyond the image
        elif not (self._workspace.runner.is_running or self.preview.pending_count):  # they would delay the outlines
            self.numbers.update_points(project, out_of_view_seeds)
        elif self._workspace.runner.is_tracking_all or not self.numbers.is_for_displayed_plane:
            self.numbers.clear_points()
        for lines in (self.shaft, self.aperture_overlay, self.preview, self.evolution):
            lines.update_points()
