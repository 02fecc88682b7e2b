"""Triangle meshes of spines and dendritic shafts, for the 3D view."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from skimage.measure import marching_cubes

from spinetrace.core.image.segmentation import Segmentation
from spinetrace.core.numerics.compiled import Array

_PITCH_UM = np.array([0.25, 0.1, 0.1])  # z, y and x of the grid that a label is resampled to
_SMOOTHING_SIGMA = 0.7  # in grid steps: removes the steps between voxels
_PADDING = 3  # grid steps of background, so that the surface closes
_SURFACE_LEVEL = 0.4  # of the smoothed label's maximum; at 0.5, smoothing breaks thin necks
_RING_VERTEX_COUNT = 12


class Mesh(NamedTuple):
    """A closed surface.

    Attributes
    ----------
    vertices_um : (vertices, 3) float
        z, y and x from the centre of the image's first voxel.
    faces : (triangles, 3) int
        Indices into `vertices_um`, in right-handed order about the outward normal.
    """

    vertices_um: Array
    faces: Array


def build_spine_mesh(segmentation: Segmentation, voxel_size_um: Array) -> Mesh:
    """Return the smoothed surface of a spine's 3D label, by marching cubes.

    Parameters
    ----------
    segmentation : Segmentation
        Must have a mask that is not empty, and a depth.
    voxel_size_um : (3,) float
        z step, pixel height and pixel width.
    """
    mask = segmentation.mask
    depth = segmentation.depth
    assert mask
    assert depth
    voxels = np.stack([mask.values] * len(depth.slices)) if depth.voxels is None else depth.voxels
    grid_shape = np.ceil(voxels.shape * voxel_size_um / _PITCH_UM)
    zooms = grid_shape / voxels.shape
    occupancy = ndimage.zoom(voxels.astype(np.float32), zooms, order=1, mode="grid-constant", grid_mode=True)
    occupancy = ndimage.gaussian_filter(np.pad(occupancy, _PADDING), _SMOOTHING_SIGMA, mode="constant")
    if not occupancy.any():
        return concatenate_meshes([])
    vertices, faces, *_ = marching_cubes(occupancy, _SURFACE_LEVEL * occupancy.max(), gradient_direction="ascent")
    vertices_px = (vertices - _PADDING + 0.5) / zooms - 0.5 + (depth.first_slice, mask.top, mask.left)
    return Mesh(vertices_px * voxel_size_um, faces)


def build_tube_mesh(points_um: Array, radii_um: Array) -> Mesh:
    """Return a tube with a circular cross-section and closed ends.

    Parameters
    ----------
    points_um : (points, 3) float
        The centre line as z, y and x, with at least two points.
    radii_um : (points,) float
        The radius at each point.
    """
    tangents = _normalize_rows(np.gradient(points_um, axis=0))
    lateral_axes = _normalize_rows(np.cross(tangents, (1, 0, 0)))
    axial_axes = np.cross(tangents, lateral_axes)
    angles = np.linspace(0, 2 * np.pi, _RING_VERTEX_COUNT, endpoint=False)[:, None]
    directions = np.cos(angles) * lateral_axes[:, None] + np.sin(angles) * axial_axes[:, None]
    rings = points_um[:, None] + radii_um[:, None, None] * directions
    apexes = points_um[[0, -1]] + radii_um[[0, -1], None] * tangents[[0, -1]] * [[-0.5], [0.5]]
    vertices_um = np.vstack([rings.reshape(-1, 3), apexes])
    ring_indices = np.arange(len(vertices_um) - 2).reshape(-1, _RING_VERTEX_COUNT)
    # Each apex stands for a ring of coincident vertices, whose degenerate triangles are dropped below.
    indices = np.pad(ring_indices, ((1, 1), (0, 0)), constant_values=(len(vertices_um) - 2, len(vertices_um) - 1))
    next_indices = np.roll(indices, -1, axis=1)
    upper_faces = np.stack([indices[:-1], next_indices[:-1], next_indices[1:]], axis=-1)[1:]
    lower_faces = np.stack([indices[:-1], next_indices[1:], indices[1:]], axis=-1)[:-1]
    return Mesh(vertices_um, np.vstack([upper_faces.reshape(-1, 3), lower_faces.reshape(-1, 3)]))


def concatenate_meshes(meshes: Sequence[Mesh]) -> Mesh:
    """Return one mesh with the vertices and the faces of all `meshes`, in their order."""
    offsets = np.cumsum([0, *(len(mesh.vertices_um) for mesh in meshes)])[:-1]
    faces = [mesh.faces + offset for mesh, offset in zip(meshes, offsets, strict=True)]
    vertices_um = [mesh.vertices_um for mesh in meshes]
    return Mesh(np.vstack([np.empty((0, 3)), *vertices_um]), np.vstack([np.empty((0, 3), int), *faces]))


def _normalize_rows(vectors: Array) -> Array:
    """Return `vectors`, (n, 3), at unit length. A zero vector becomes the y axis."""
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.where(lengths > 0, vectors / lengths.clip(1e-12), (0, 1, 0))
