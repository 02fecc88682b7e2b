"""The layers that show the dendrite tree: its centre lines with each spine's attachment, and the branch numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from spinetrace.core.numerics.compiled import Array
from spinetrace.plotting.dendrite_scene import DendriteScene, get_branch_colour
from spinetrace.plotting.spine_colours import MISSING_COLOUR, Colour
from spinetrace.project.project import Project
from spinetrace.ui.layers.base import OverlayLayer
from spinetrace.ui.layers.factories import create_points_layer
from spinetrace.ui.layers.lines import resample_line

# Diameters in µm, which also is the width of a line of overlapping points.
_LINE_WIDTH_UM = 0.22
_SELECTED_LINE_WIDTH_UM = 0.55
_STALK_WIDTH_UM = 0.14
_HEAD_DIAMETER_UM = 0.45
_SELECTED_HEAD_DIAMETER_UM = 0.9
_ROOT_DIAMETER_UM = 1.2
_POINT_SPACING_UM = 0.08
_ROOT_COLOUR = 1.0, 1.0, 1.0
_BADGE_COLOUR = "#000000d8"

type _PointGroup = tuple[Array, Colour, float]
"""Points whose last two columns are y and x in pixels, their colour, and their diameter in µm."""


class TreeLayer(OverlayLayer):
    """Draws all branches over the displayed plane, whatever their depth, with a line to the head of each spine."""

    def draw_scene(
        self, scene: DendriteScene, colours: Mapping[int, Colour] | None, selected_branch: int | None
    ) -> None:
        """Show the layer with the tree of `scene`. In 3D, where the surface shows the rest, only its roots.

        Parameters
        ----------
        scene : DendriteScene
            The displayed frame.
        colours : mapping of int to Colour, or None
            The colours of the heads, by spine. By default, those of their branches.
        selected_branch : int or None
            The number of a branch to draw wider.
        """
        layer = self.show()
        pixel_size_um = scene.result.series.grid.pixel_size
        roots_px = scene.roots_px
        groups: list[_PointGroup] = []
        if not self._is_3d:
            groups += _list_lines(scene, selected_branch)
            groups += _list_heads(scene, colours, self._navigation.selected_spine)
        groups.append((roots_px, _ROOT_COLOUR, _ROOT_DIAMETER_UM))
        point_groups, group_colours, diameters_um = zip(*groups, strict=True)
        point_counts = [len(points) for points in point_groups]
        points_px = np.vstack([points[:, -2:] for points in point_groups])
        depths = [self._get_plane_index(z) for z in roots_px[:, 0]] if self._is_3d else self._get_plane_index(None)
        self._set_points(np.insert(points_px, 0, depths, axis=1))
        if len(layer.data):
            layer.size = np.repeat(diameters_um, point_counts) / pixel_size_um
            layer.face_color = np.repeat(group_colours, point_counts, axis=0)

    def move_to_displayed_plane(self) -> None:
        """Keep the points in view when the user changes the slice."""
        if self.is_visible and not self._is_3d:
            self._set_points(np.insert(self._layer.data[:, 1:], 0, self._get_plane_index(None), axis=1))

    def _create_layer(self, project: Project, image: Any) -> Any:
        style: dict[str, Any] = {
            "canvas_size_limits": (1.5, 24),
            "border_width": 0,
            "border_color": "transparent",
            "antialiasing": 0.5,
        }
        return create_points_layer("Dendrites", image, 3, **style)


class BranchNumbersLayer(OverlayLayer):
    """Writes each branch's number at its midpoint."""

    def draw_scene(self, scene: DendriteScene) -> None:
        """Show the layer with the branches of `scene`."""
        layer = self.show()
        branches = scene.branches
        midpoints_px = map(scene.get_midpoint, branches.values())
        self._set_points([(self._get_plane_index(z), y, x) for z, y, x in midpoints_px])
        texts = list(map(str, branches))
        if len(layer.data) and np.atleast_1d(layer.text.values).tolist() != texts:
            colours = list(map(get_branch_colour, branches))
            style = {"size": 9, "anchor": "center", "blending": "translucent_no_depth"}
            layer.text = {"string": texts, "color": {"array": colours}, **style}

    def _create_layer(self, project: Project, image: Any) -> Any:
        style: dict[str, Any] = {"symbol": "square", "face_color": _BADGE_COLOUR, "border_color": "transparent"}
        size_px = max(project.series.plane_shape)  # so that the upper limit applies at any zoom
        return create_points_layer("Branch numbers", image, 3, size=size_px, canvas_size_limits=(0, 20), **style)


def _list_lines(scene: DendriteScene, selected_branch: int | None) -> list[_PointGroup]:
    """Return each centre line, and a line from the base of each spine to its head."""
    spacing_px = _POINT_SPACING_UM / scene.result.series.grid.pixel_size
    groups: list[_PointGroup] = []
    for number, branch in scene.branches.items():
        colour = get_branch_colour(number)
        width_um = _SELECTED_LINE_WIDTH_UM if number == selected_branch else _LINE_WIDTH_UM
        groups.append((resample_line(scene.nodes_px[branch.node_indices, 1:], spacing_px), colour, width_um))
        spines = scene.spines[scene.spines.branch == number]
        bases_px = scene.interpolate_points(branch, spines.path_distance.to_numpy(float))[:, 1:]
        for stalk_px in np.stack([bases_px, scene.get_heads(spines.spine)], axis=1):
            groups.append((resample_line(stalk_px, spacing_px), colour, _STALK_WIDTH_UM))
    return groups


def _list_heads(
    scene: DendriteScene, colours: Mapping[int, Colour] | None, selected_spine: int | None
) -> list[_PointGroup]:
    """Return a dot for each spine's head, larger for the selected spine."""
    spines = scene.spines
    groups: list[_PointGroup] = []
    for spine, branch, head_px in zip(spines.spine, spines.branch, scene.get_heads(spines.spine), strict=True):
        branch_colour = MISSING_COLOUR if pd.isna(branch) else get_branch_colour(int(branch))
        diameter_um = _SELECTED_HEAD_DIAMETER_UM if spine == selected_spine else _HEAD_DIAMETER_UM
        groups.append((head_px[None], colours[spine] if colours else branch_colour, diameter_um))
    return groups
