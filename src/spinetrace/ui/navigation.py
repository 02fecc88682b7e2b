"""The displayed frame and slice, the camera, and the selected spine."""

from typing import Any

import numpy as np
from qtpy.QtCore import QObject, Signal

from spinetrace.project.project import Project
from spinetrace.ui.background import create_single_shot_timer
from spinetrace.ui.dock_state import DockState
from spinetrace.ui.image_display import ImageDisplay
from spinetrace.ui.layer_transforms import compute_fit_zoom, set_camera_centre

_ZOOMED_WIDTH_UM = 7.0  # the width of the view when it zooms in on a spine
_CANVAS_FRACTION = 0.95  # that the whole image fills, so that its edges are visible


class Navigation(QObject):
    """Converts between napari's world coordinates and the indices of the open series.

    Attributes
    ----------
    selected_spine : int or None
        The number of the spine that edits apply to.
    """

    changed = Signal()
    """The frame, the slice or the selected spine has changed."""

    def __init__(self, viewer: Any, display: ImageDisplay, dock_state: DockState) -> None:
        super().__init__()
        self._viewer = viewer
        self._display = display
        self._dock_state = dock_state
        self.selected_spine: int | None = None
        self._series_shape: tuple[int, ...] = ()
        self._requested_frame: int | None = None
        self._clamp_timer = create_single_shot_timer(self, self._clamp_slider)
        viewer.dims.events.point.connect(self._on_slider_moved)

    @property
    def frame(self) -> int:
        """The index of the displayed frame, or 0 if no project is open."""
        return self._get_axis_index(0) if self._series_shape and self._display.layer.ndim > 2 else 0

    @property
    def z(self) -> int:
        """The index of the displayed slice, or 0 if the series has no z axis."""
        return self._get_axis_index(1) if len(self._series_shape) == 4 else 0

    def reset(self, series_shape: tuple[int, ...] = (), selected_spine: int | None = None) -> None:
        """Switch to another series, without emitting `changed`.

        Parameters
        ----------
        series_shape : tuple of int
            TYX or TZYX. Empty if no project is open.
        selected_spine : int, optional
            The initial selection.
        """
        self._series_shape = series_shape
        self.selected_spine = selected_spine
        self._requested_frame = None

    def select_spine(self, spine: int | None) -> None:
        """Change the selection, and emit `changed` if it differs.

        Parameters
        ----------
        spine : int | None
            Spine number, or None to clear the selection.
        """
        if spine != self.selected_spine:
            self.selected_spine = spine
            self.changed.emit()

    def show_frame(self, frame: int, z: float | None = None) -> None:
        """Move the viewer's sliders.

        Parameters
        ----------
        frame : int
            The frame's index.
        z : float, optional
            The depth in slices. By default the displayed slice is kept.
        """
        image = self._display.layer
        first_axis = self._viewer.dims.ndim - image.ndim
        if image.ndim > 2 and first_axis >= 0:
            point = image.data_to_world((frame, round(z or 0), 0, 0)[: image.ndim])
            axes = [0, 1] if image.ndim == 4 and z is not None else [0]
            self._viewer.dims.set_point([first_axis + axis for axis in axes], [point[axis] for axis in axes])

    def centre_camera(self, y: float, x: float) -> None:
        """Centre the view on a point of the displayed plane.

        Parameters
        ----------
        y, x : float
            In the image's pixels.
        """
        image = self._display.layer
        position_px = (self.frame, self.z, y, x) if image.ndim == 4 else (self.frame, y, x)
        set_camera_centre(self._viewer, image, position_px)

    def zoom_to_spine(self, project: Project, spine: int, frame: int) -> None:
        """Show a spine's head in the centre of the view, and zoom in unless the view is already closer.

        Parameters
        ----------
        project : Project
            Supplies the position.
        spine, frame : int
            The spine's number, and the frame to display. If it is not tracked there, the view centres on its seed.
        """
        position = (project.state.segmentations.get((spine, frame)) or project.state.seeds[spine]).position
        self.show_frame(frame, position.optional_z_slices)
        self.centre_camera(position.y_px, position.x_px)
        width_px = _ZOOMED_WIDTH_UM / project.series.grid.pixel_size
        camera = self._viewer.scene.camera
        camera.zoom = max(camera.zoom, compute_fit_zoom(self._viewer, self._display.layer, (width_px, width_px)))

    def fit_camera(self) -> None:
        """Centre and zoom the view so that it shows the whole image."""
        height, width = self._series_shape[-2:]
        self.centre_camera((height - 1) / 2, (width - 1) / 2)
        zoom = compute_fit_zoom(self._viewer, self._display.layer, (height, width))
        self._viewer.scene.camera.zoom = _CANVAS_FRACTION * zoom

    def request_frame(self, frame: int) -> None:
        """Queue a frame for `show_requested_frame`, if the dock is open.

        Parameters
        ----------
        frame : int
            Frame index. It replaces any earlier request.
        """
        self._requested_frame = frame if self._dock_state.is_open else None

    def show_requested_frame(self) -> bool:
        """Show the frame from the last `request_frame`, and return whether that moved the slider."""
        frame = self._requested_frame
        self._requested_frame = None
        if frame is None or frame == self.frame:
            return False
        self.show_frame(frame)
        return True

    def disconnect_viewer(self) -> None:
        """Stop following the viewer's sliders."""
        self._viewer.dims.events.point.disconnect(self._on_slider_moved)

    def _get_axis_index(self, axis: int) -> int:
        """Return the slider's position along `axis`, clipped to the series."""
        image = self._display.layer
        if self._viewer.dims.ndim < image.ndim:
            return 0
        coordinate = image.world_to_data(self._viewer.dims.point)[axis]
        return int(np.clip(round(coordinate), 0, self._series_shape[axis] - 1))

    def _clamp_slider(self) -> None:
        if self._series_shape:
            self.show_frame(self.frame)

    def _on_slider_moved(self) -> None:
        image = self._display.layer
        if self._series_shape and 2 < image.ndim <= self._viewer.dims.ndim and image in self._viewer.layers:
            coordinate = image.world_to_data(self._viewer.dims.point)[0]
            # A layer with more frames lets the slider go past the end of the series.
            if self._dock_state.is_open and abs(coordinate - self.frame) > 0.5:
                self._clamp_timer.start(0)
        self.changed.emit()
