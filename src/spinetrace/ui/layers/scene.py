"""Synchronizes the tree, the 3D surfaces and the spines' colours with the project and the view."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from qtpy.QtCore import QObject, Signal

from spinetrace.analysis.results import Result
from spinetrace.core.image.segmentation import Segmentation
from spinetrace.core.numerics.compiled import Array
from spinetrace.io.kernels import compile_kernels
from spinetrace.plotting.dendrite_scene import DendriteScene, get_branch_colour
from spinetrace.plotting.meshes import Mesh, build_spine_mesh, build_tube_mesh, concatenate_meshes
from spinetrace.plotting.spine_colours import NUMBER_COLUMN, SpineColouring, compute_spine_colours
from spinetrace.project.project import Project
from spinetrace.ui.background import create_single_shot_timer
from spinetrace.ui.layers.images import ProjectionLayer
from spinetrace.ui.layers.labels import LabelsLayer
from spinetrace.ui.layers.surface import ColouredMesh, SurfaceLayer
from spinetrace.ui.layers.tree import BranchNumbersLayer, TreeLayer
from spinetrace.ui.workspace import Workspace

_CLICK_RADIUS_UM = 1.0  # about a head on the projection
_SHAFT_COLOUR = 0.75, 0.79, 0.85


@dataclass(frozen=True)
class _Request:
    """What the viewer needs now. `has_surface` and `has_projection` select the expensive parts."""

    result: Result
    frame: int
    colour_column: str
    has_surface: bool
    has_projection: bool


@dataclass(frozen=True)
class _Response:
    """The data for a `_Request`. `spine_meshes` is a cache for the next request."""

    request: _Request
    scene: DendriteScene
    colouring: SpineColouring
    projection: Array | None
    surface: ColouredMesh | None = None
    spine_meshes: Mapping[Segmentation, Mesh] = field(default_factory=dict)


class SceneController(QObject):
    """Computes in a worker thread what the tree's layers, the 3D view and the colouring show, while any is in use.

    Parameters
    ----------
    workspace : Workspace
        The viewer's components.
    labels : LabelsLayer
        The outlines, which take the colours. In 3D, the surface replaces them.

    Attributes
    ----------
    colour_column : str
        The column of the measurements table that colours the spines.
    is_tree_shown, is_projection_shown : bool
        Whether to draw the tree, and whether to draw it over a stack's maximum projection and not over one slice.
    selected_branch : int or None
        The branch to emphasize.
    """

    updated = Signal()
    """`scene` and `colouring` have changed."""

    def __init__(self, workspace: Workspace, labels: LabelsLayer) -> None:
        super().__init__(workspace)
        self._workspace = workspace
        self._labels = labels
        self.projection = ProjectionLayer(workspace)
        self.surface = SurfaceLayer(workspace)
        self.tree = TreeLayer(workspace)
        self.branch_numbers = BranchNumbersLayer(workspace)
        self.colour_column = NUMBER_COLUMN
        self.is_tree_shown = False
        self.is_projection_shown = True
        self.selected_branch: int | None = None
        self._result: Result | None = None
        self._response: _Response | None = None
        self._is_computing = False
        self._update_timer = create_single_shot_timer(self, self._update_layers)
        self._project: Project | None = None
        workspace.document.opened.connect(self._on_opened)
        workspace.document.changed.connect(self._invalidate_result)
        workspace.navigation.changed.connect(self._on_navigated)
        workspace.viewer.dims.events.ndisplay.connect(self._on_display_changed)
        workspace.viewer.dims.events.order.connect(self.schedule_update)
        workspace.dock_state.changed.connect(self.schedule_update)

    @property
    def scene(self) -> DendriteScene | None:
        """The scene that was computed last for the open project, if any."""
        return self._response.scene if self._response else None

    @property
    def colouring(self) -> SpineColouring | None:
        """The colours of `scene`."""
        return self._response.colouring if self._response else None

    def schedule_update(self) -> None:
        """Bring the layers up to date, after a change of an attribute."""
        self._update_timer.start(0)

    def _on_opened(self) -> None:
        if self._workspace.document.project is not self._project:
            self._project = self._workspace.document.project
            self._response = None
            self.colour_column = NUMBER_COLUMN
            self.selected_branch = None
            self.updated.emit()
        self._invalidate_result()

    def _invalidate_result(self) -> None:
        self._result = None
        self.schedule_update()

    def _on_display_changed(self) -> None:
        if self._workspace.viewer.dims.ndisplay == 2:
            self._remove_surface()  # at once, since a drawing tool may be about to use the labels
        self.schedule_update()

    def _on_navigated(self) -> None:
        self.surface.update_selection()
        scene = self.scene
        if scene is None or scene.frame != self._workspace.navigation.frame:
            self.schedule_update()
        elif self.branch_numbers.is_visible:
            self.tree.move_to_displayed_plane()
            self.branch_numbers.draw_scene(scene)

    def _make_request(self, project: Project) -> _Request | None:
        """Return what the view needs, or None if it needs nothing."""
        is_3d = self._workspace.viewer.dims.ndisplay == 3
        has_surface = is_3d and project.series.is_stack
        is_needed = has_surface or self.is_tree_shown or self.colour_column != NUMBER_COLUMN
        if not (is_needed and project.object_kind.is_spine):
            return None
        self._result = self._result or Result(project)
        has_projection = self.is_tree_shown and self.is_projection_shown and project.series.is_stack and not is_3d
        return _Request(self._result, self._workspace.navigation.frame, self.colour_column, has_surface, has_projection)

    def _update_layers(self) -> None:
        project = self._workspace.document.project
        if project is None or self._workspace.is_closed:
            return
        if not self.is_tree_shown:
            self._labels.covered_click_handler = None
            for member in (self.projection, self.tree, self.branch_numbers):
                member.remove()
        if project.state.pending or self._is_computing or not self._workspace.dock_state.is_open:
            return
        request = self._make_request(project)
        if request is None:
            self._labels.set_colours(None)
        elif self._response and self._response.request == request:
            self._draw_response(self._response)
        else:
            self._is_computing = True
            task = partial(_compute_response, request, self._response)
            on_result = partial(self._store_response, project)
            self._workspace.background.submit(task, on_result, partial(self._finish_computing, request))

    def _store_response(self, project: Project, response: _Response) -> None:
        if project is self._workspace.document.project:
            self._response = response

    def _finish_computing(self, request: _Request) -> None:
        """Draw the response, or compute a newer one. A request that failed is not repeated."""
        self._is_computing = False
        has_succeeded = self._response is not None and self._response.request is request
        if has_succeeded or request.result is not self._result:
            self._update_layers()

    def _draw_response(self, response: _Response) -> None:
        is_coloured = response.request.colour_column != NUMBER_COLUMN
        self._labels.set_colours(response.colouring.colours if is_coloured else None)
        self._labels.covered_click_handler = None if response.projection is None else self._select_nearest_spine
        if response.projection is None:
            self.projection.remove()
        else:
            self.projection.show_image(response.projection)
        if response.surface is None or not len(response.surface.mesh.faces):
            self._remove_surface()
        else:
            self._show_surface(response.surface)
        if self.is_tree_shown:
            self.tree.draw_scene(
                response.scene, response.colouring.colours if is_coloured else None, self.selected_branch
            )
            self.branch_numbers.draw_scene(response.scene)
            for member in (self.projection, self.surface, self.tree, self.branch_numbers):
                member.move_to_top()
        self.updated.emit()

    def _select_nearest_spine(self, y_px: float, x_px: float) -> None:
        """Select the spine whose head is under a click on the projection, and go to its slice."""
        scene = self.scene
        if scene is None or scene.spines.empty:
            return
        distances_px = np.linalg.norm(scene.get_heads(scene.spines.spine) - (y_px, x_px), axis=1)
        if distances_px.min() * scene.result.series.grid.pixel_size < _CLICK_RADIUS_UM:
            row = scene.spines.iloc[int(distances_px.argmin())]
            self._workspace.navigation.select_spine(int(row.spine))
            self._workspace.navigation.show_frame(scene.frame, row.z)
            self._labels.spine_clicked.emit(int(row.spine))
            self.schedule_update()

    def _show_surface(self, surface: ColouredMesh) -> None:
        is_new = self.surface.layer is None
        self.surface.show_mesh(surface)
        if is_new:
            self._labels.hide()
            self.surface.activate_tool("pan_zoom")

    def _remove_surface(self) -> None:
        """Return to the labels. The layer is removed and not hidden, as napari cannot save it with the others."""
        if self.surface.layer is not None and self._workspace.document.project:
            was_active = self._workspace.viewer.layers.selection.active is self.surface.layer
            self._labels.show()
            if was_active:
                self._labels.activate_tool("pan_zoom")
            self.surface.remove()


def _compute_response(request: _Request, previous: _Response | None) -> _Response:
    """Compute the data for `request` in a worker thread, reusing the parts of `previous` that still hold."""
    compile_kernels()
    result = request.result
    scene = DendriteScene.from_result(result, request.frame)
    column = request.colour_column if request.colour_column in result.measurements else NUMBER_COLUMN
    colouring = compute_spine_colours(result.measurements, column, request.frame)
    projection = None
    if request.has_projection:
        if previous and previous.scene.frame == request.frame and previous.scene.result.series is result.series:
            projection = previous.projection
        if projection is None:
            projection = result.series.compute_max_projection(request.frame)
    _ = result.dendrites, result.clustering  # cached here, for the GUI thread
    if not request.has_surface:
        return _Response(request, scene, colouring, projection)
    voxel_size_um = np.array(result.tree.voxel_size_um)
    is_cache_valid = previous and previous.scene.result.series is result.series
    cached_meshes = previous.spine_meshes if previous and is_cache_valid else {}
    spine_meshes = {}
    parts = []
    for spine in scene.spines.spine.tolist():
        segmentation = result.state.segmentations[spine, request.frame]
        if segmentation.mask and segmentation.depth:
            mesh = cached_meshes.get(segmentation) or build_spine_mesh(segmentation, voxel_size_um)
            spine_meshes[segmentation] = mesh
            parts.append((mesh, spine, colouring.colours[spine]))
    for branch in scene.branches.values():
        nodes = branch.node_indices
        number = {"branch": branch.number, "tree": branch.tree_number}.get(column)
        mesh = build_tube_mesh(scene.nodes_px[nodes] * voxel_size_um, result.tree.radii_um[nodes])
        parts.append((mesh, 0, get_branch_colour(number) if number else _SHAFT_COLOUR))
    vertex_counts = [len(mesh.vertices_um) for mesh, _, _ in parts]
    surface = ColouredMesh(
        concatenate_meshes([mesh for mesh, _, _ in parts]),
        np.repeat([spine for _, spine, _ in parts], vertex_counts),
        np.repeat([colour for _, _, colour in parts], vertex_counts, axis=0),
        voxel_size_um,
    )
    return _Response(request, scene, colouring, projection, surface, spine_meshes)
