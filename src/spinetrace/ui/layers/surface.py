"""The layer of the 3D view: shafts and spines as shaded surfaces, which the user clicks to select a spine."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from napari.layers import Surface
from qtpy.QtCore import Signal

from spinetrace.core.numerics.compiled import Array
from spinetrace.plotting.meshes import Mesh
from spinetrace.project.project import Project
from spinetrace.ui.layer_transforms import get_transform_options
from spinetrace.ui.layers.base import ProjectLayer, wait_for_click
from spinetrace.ui.layers.factories import get_alignment_options
from spinetrace.ui.workspace import Workspace

_SELECTED_COLOUR = 1.0, 1.0, 1.0


@dataclass(frozen=True)
class ColouredMesh:
    """The shafts and the spines of one frame.

    Attributes
    ----------
    mesh : Mesh
        All surfaces.
    vertex_spines : (vertices,) int
        The spine of each vertex, or 0 on a shaft.
    vertex_colours : (vertices, 3) float
        RGB from 0 to 1.
    voxel_size_um : (3,) float
        Converts the vertices to slices and pixels.
    """

    mesh: Mesh
    vertex_spines: Array
    vertex_colours: Array
    voxel_size_um: Array


class SurfaceLayer(ProjectLayer):
    """Shows a `ColouredMesh`, with the selected spine in white.

    The vertices are in µm and not in voxels, since napari's shading is wrong under an anisotropic scale.
    """

    spine_clicked = Signal(int)

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._coloured_mesh: ColouredMesh | None = None
        self._highlighted_spine: int | None = None

    def show_mesh(self, coloured_mesh: ColouredMesh) -> None:
        """Display `coloured_mesh`, which must have a face, in place of the previous one."""
        self._coloured_mesh = coloured_mesh
        if self.layer is None:
            self.show()
            return
        if self._layer.vertices is not coloured_mesh.mesh.vertices_um:
            self._layer.vertex_colors = None  # napari draws after each assignment, and the lengths must agree
            self._layer.data = coloured_mesh.mesh
            self._layer.vertex_colors = self._compute_vertex_colours()
            self.align_to_image()

    def update_selection(self) -> None:
        """Highlight the selected spine."""
        if self.layer is not None and self._highlighted_spine != self._navigation.selected_spine:
            self._layer.vertex_colors = self._compute_vertex_colours()

    def align_to_image(self) -> None:
        """Give the layer the transform of the image layer, for coordinates in µm."""
        if self.layer is None or self._document.project is None:
            return
        options = self._get_transform_options(self._workspace.display.layer)
        current_options = get_transform_options(self._layer, 3)
        self._layer.units = options["units"]
        if not all(np.allclose(options[name], current_options[name]) for name in ("scale", "translate", "affine")):
            for name, value in (options | {"rotate": np.eye(3), "shear": np.eye(3)}).items():
                setattr(self._layer, name, value)

    def _get_transform_options(self, image: Any) -> dict[str, Any]:
        assert self._coloured_mesh
        options = get_alignment_options(image, 3)
        return options | {"scale": options["scale"] / self._coloured_mesh.voxel_size_um}

    def _compute_vertex_colours(self) -> Array:
        assert self._coloured_mesh
        self._highlighted_spine = self._navigation.selected_spine
        is_selected = self._coloured_mesh.vertex_spines == (self._highlighted_spine or -1)
        return np.where(is_selected[:, None], _SELECTED_COLOUR, self._coloured_mesh.vertex_colours)

    def _create_layer(self, project: Project, image: Any) -> Any:
        assert self._coloured_mesh
        layer = Surface(
            self._coloured_mesh.mesh,
            name="Shafts and spines",
            vertex_colors=self._compute_vertex_colours(),
            shading="smooth",
            blending="opaque",
            **self._get_transform_options(image),
        )
        layer.mouse_drag_callbacks.append(self._on_mouse_drag)
        return layer

    def _on_mouse_drag(self, layer: Any, event: Any) -> Iterator[None]:
        """Select the spine of the nearest triangle under a click."""
        if not (yield from wait_for_click(layer, event)) or self._coloured_mesh is None:
            return
        ray = {"view_direction": event.view_direction, "dims_displayed": event.dims_displayed}
        _, face_index = layer.get_value(event.position, world=True, **ray) or (None, None)
        if face_index is None:
            return
        if spine := int(self._coloured_mesh.vertex_spines[self._coloured_mesh.mesh.faces[face_index, 0]]):
            self._navigation.select_spine(spine)
            self.spine_clicked.emit(spine)
