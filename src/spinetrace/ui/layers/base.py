"""The base classes of the layers. The project holds the data, so the user can delete any layer without loss."""

from collections.abc import Generator
from typing import Any, ClassVar

import numpy as np
from napari.layers import Image
from qtpy.QtCore import QObject, QTimer, Signal

from spinetrace.core.numerics.compiled import Array
from spinetrace.project.project import Project
from spinetrace.ui.background import create_single_shot_timer
from spinetrace.ui.layer_transforms import TRANSFORM_EVENTS, align_layer, display_yx_axes, is_yx_displayed
from spinetrace.ui.workspace import Workspace

_CLICK_TOLERANCE_PX = 3  # screen pixels between press and release; more is a drag


def wait_for_click(layer: Any, event: Any) -> Generator[None, None, bool]:
    """Yield until the mouse button is released, and return whether it was a click with no tool active.

    Parameters
    ----------
    layer, event
        The arguments of a mouse drag callback. napari resumes that generator at each mouse event.
    """
    press_position = event.pos
    yield
    while event.type == "mouse_move":
        yield
    return layer.mode == "pan_zoom" and bool(np.allclose(press_position, event.pos, atol=_CLICK_TOLERANCE_PX))


class ProjectLayer(QObject):
    """Owns one napari layer, and creates it whenever it is needed and not in the viewer.

    Subclasses implement `_create_layer`, and `_on_added` if they fill the layer or handle its events.
    """

    added = Signal()
    """The napari layer was created and added to the viewer."""
    visibility_changed = Signal()
    tool_activated = Signal()
    is_editable: ClassVar[bool] = False

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self._viewer = workspace.viewer
        self._document = workspace.document
        self._navigation = workspace.navigation
        self._notifier = workspace.notifier
        self._layer: Any = None
        self._alignment_timer = create_single_shot_timer(self, self.align_to_image)

    @property
    def layer(self) -> Any:
        """The napari layer, or None if it is not in the viewer."""
        return self._layer if self._layer is not None and self._layer in self._viewer.layers else None

    @property
    def is_visible(self) -> bool:
        """Whether the layer is in the viewer and not hidden."""
        return self.layer is not None and bool(self._layer.visible)

    def has_layer(self, layer: Any) -> bool:
        """Return whether this object created the napari layer `layer`."""
        return layer is self._layer

    def show(self) -> Any:
        """Make the napari layer visible, creating it if necessary, and return it."""
        project = self._document.require_project()
        if self.layer is None:
            self._add_layer(project)
        if not self._layer.visible:  # assigning it resets the active tool
            self._layer.visible = True
        return self._layer

    def hide(self) -> None:
        """Hide the napari layer, if it is in the viewer."""
        if self.layer is not None:
            self._layer.visible = False

    def remove(self) -> None:
        """Remove the napari layer and discard any state, when the project closes."""
        if self.layer is not None:
            self._viewer.layers.remove(self._layer)
        self._layer = None

    def move_to_top(self) -> None:
        """Draw the napari layer over all others, if it is in the viewer."""
        layers = self._viewer.layers
        if self.layer is not None and layers[-1] is not self._layer:
            layers.move(layers.index(self._layer), len(layers))

    def redraw(self) -> None:
        """Make napari read the displayed plane again."""
        if self.layer is not None:
            self._layer.refresh(thumbnail=False, extent=False)

    def activate_tool(self, mode: str) -> None:
        """Show and select the layer, and choose one of its tools.

        Parameters
        ----------
        mode : str
            A napari mode of the layer. Any but "pan_zoom" also switches to the 2D view of rows and columns.
        """
        self.tool_activated.emit()
        layer = self.show()
        self._viewer.layers.selection.active = layer
        if mode != "pan_zoom":
            self._viewer.dims.ndisplay = 2
            display_yx_axes(self._viewer)
        layer.mode = mode

    def align_to_image(self) -> None:
        """Give the layer the transform of the image layer."""
        if self._layer is not None and self._document.project:
            align_layer(self._layer, self._workspace.display.layer)

    def _create_layer(self, project: Project, image: Any) -> Any:
        """Return a new napari layer that is aligned to the layer `image`."""
        raise NotImplementedError

    def _on_added(self) -> None:
        """Finish setting up a napari layer that has just been added to the viewer."""

    def _add_layer(self, project: Project) -> None:
        """Create the napari layer and add it, keeping the viewer's active layer."""
        active_layer = self._viewer.layers.selection.active
        layer = self._create_layer(project, self._workspace.display.layer)
        for name in TRANSFORM_EVENTS:  # napari's transform tool moves whichever layer is selected
            layer.events[name].connect(lambda: self._alignment_timer.start(0))
        layer.events.visible.connect(lambda _: self.visibility_changed.emit())
        layer.events.editable.connect(lambda: self._lock_if_read_only(layer))  # napari resets it after the 3D view
        self._layer = self._viewer.add_layer(layer)
        self._viewer.layers.selection.active = active_layer
        self._on_added()
        self.added.emit()

    def _lock_if_read_only(self, layer: Any) -> None:
        is_writable = isinstance(layer, Image) or (self._workspace.dock_state.is_open and self.is_editable)
        if layer.editable and not is_writable:
            layer.editable = False


class EditablePointsLayer(ProjectLayer):
    """Points that are synchronized with the project in both directions.

    Subclasses implement `_write_points` and `_apply_user_changes`.
    """

    is_editable = True

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._is_updating = False

    def update_points(self) -> None:
        """Replace the layer's points with the project's."""
        project = self._document.project
        if self.layer is None or project is None:
            return
        self._is_updating = True
        try:
            self._write_points(self._layer, project)
        finally:
            self._is_updating = False

    def _write_points(self, layer: Any, project: Project) -> None:
        """Copy the points from `project` to `layer`."""
        raise NotImplementedError

    def _apply_user_changes(self) -> None:
        """Edit the project to match the layer."""
        raise NotImplementedError

    def _convert_to_layer_data(self, positions_px: list[tuple[float, float, float, float]]) -> Array:
        """Return TZYX positions as (n, 4), or as (n, 3) if the image has no z axis."""
        points = np.reshape(positions_px, (-1, 4)).astype(float)
        return points if self._workspace.display.layer.ndim == 4 else np.delete(points, 1, axis=1)

    def _on_added(self) -> None:
        self._layer.events.data.connect(self._on_data_changed)
        self.update_points()

    def _on_data_changed(self, event: Any) -> None:
        if not self._is_updating and event.action in ("added", "removed", "changed"):
            QTimer.singleShot(0, self._apply_user_changes)


class OverlayLayer(ProjectLayer):
    """Read-only points over the displayed frame.

    They have three axes, the image's last three. In 2D the points lie in the displayed plane. In 3D they lie at their
    own depth in a z-stack, and at the current frame in a series of planes.
    """

    @property
    def _is_3d(self) -> bool:
        return bool(self._viewer.dims.ndisplay == 3)

    def _get_plane_index(self, z: float | None) -> float:
        """Return the first coordinate of a point whose depth is `z`."""
        if not self._document.require_project().series.is_stack:
            return self._navigation.frame
        return z if self._is_3d and z is not None else self._navigation.z

    def clear_points(self) -> None:
        """Erase the points, without showing or hiding the layer."""
        if self.layer is not None:
            self._set_points([])

    def _set_points(self, points: Any) -> None:
        """Set (n, 3) `points`, or none while the axes are rolled."""
        points = np.reshape(points if is_yx_displayed(self._viewer) else [], (-1, 3))
        if not np.array_equal(points, self._layer.data):
            self._layer.data = points
            self._layer.selected_data = set()
