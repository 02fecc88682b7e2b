"""Layers of polylines: the shafts' centre lines, the summed regions, and the evolving curves."""

from typing import Any

import numpy as np

from spinetrace.core.numerics.compiled import Array
from spinetrace.project.project import Project
from spinetrace.ui.layers.base import OverlayLayer
from spinetrace.ui.layers.factories import create_points_layer
from spinetrace.ui.workspace import Workspace

_POINT_SPACING = 0.6  # of the line width, so that consecutive points overlap
_MAX_OPAQUE_CURVE_COUNT = 3  # more curves are particles, whose density shows only if they are translucent
_PARTICLE_OPACITY = 0.2


class LinesLayer(OverlayLayer):
    """Draws polylines as dense points: napari's directory writer rejects a Vectors layer, and Shapes are slow to set.

    Parameters
    ----------
    workspace : Workspace
        The viewer's components.
    name : str
        The name in napari's layer list.
    colour : str
        A colour's name or hex code.
    width_um : float
        The line width.
    """

    def __init__(self, workspace: Workspace, name: str, colour: str, width_um: float) -> None:
        super().__init__(workspace)
        self._name = name
        self._colour = colour
        self._width_um = width_um
        self._points_px: Array = np.empty((0, 2))
        self._z: float | None = None

    def draw_lines(self, lines: list[Array], z: float | None = None) -> None:
        """Show the layer with `lines` in place of the previous ones.

        Parameters
        ----------
        lines : list of ndarray, each (n, 2)
            Polylines as (y, x) in the image's pixels.
        z : float, optional
            Their depth in slices, for the 3D view. By default, the displayed slice.
        """
        self.show().opacity = self._get_opacity(len(lines))
        self._set_lines(lines)
        self._z = z
        self.update_points()

    def clear_lines(self) -> None:
        """Erase the lines, without showing or hiding the layer."""
        self._points_px = np.empty((0, 2))
        self.update_points()

    def update_points(self) -> None:
        """Move the lines to the displayed plane."""
        if self.is_visible and self._document.project:
            self._set_points(np.insert(self._points_px, 0, self._get_plane_index(self._z), axis=1))

    def remove(self) -> None:
        """Remove the napari layer and discard the lines."""
        super().remove()
        self.clear_lines()

    def _set_lines(self, lines: list[Array]) -> None:
        spacing_px = _POINT_SPACING * self._width_um / self._document.require_project().series.grid.pixel_size
        resampled_lines = [resample_line(line, spacing_px) for line in lines if len(line)]
        self._points_px = np.concatenate([np.empty((0, 2)), *resampled_lines])

    def _get_opacity(self, line_count: int) -> float:
        return 1.0

    def _create_layer(self, project: Project, image: Any) -> Any:
        return create_points_layer(
            self._name,
            image,
            3,
            size=self._width_um / project.series.grid.pixel_size,
            canvas_size_limits=(1.5, 20),
            face_color=self._colour,
            border_color=self._colour,
            antialiasing=0.5,
        )


class EvolutionLayer(LinesLayer):
    """Plays the curve evolution and the particles of one spine while the tracker runs."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace, "Evolution", "yellow", width_um=0.02)

    def show_curves(self, frame: int, curves: list[Array]) -> None:
        """Go to a frame and draw the tracker's current curves, unless it has finished or the dock is closed.

        Parameters
        ----------
        frame : int
            The frame that is being tracked.
        curves : list of ndarray, each (n, 2)
            As (y, x) in the image's pixels.
        """
        if self._workspace.dock_state.is_open and self._workspace.runner.is_running:
            self._navigation.show_frame(frame)
            self.draw_lines(curves)

    def _get_opacity(self, line_count: int) -> float:
        return _PARTICLE_OPACITY if line_count > _MAX_OPAQUE_CURVE_COUNT else 1.0


def resample_line(line: Array, spacing: float) -> Array:
    """Return points (m, 2) at most `spacing` apart along the polyline `line` (n, 2)."""
    arc_lengths = np.r_[0, np.hypot(*np.diff(line, axis=0).T).cumsum()]
    samples = np.linspace(0, arc_lengths[-1], int(arc_lengths[-1] / spacing) + 2)
    return np.column_stack([np.interp(samples, arc_lengths, coordinates) for coordinates in line.T])
