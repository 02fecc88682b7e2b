"""Transforms between layer pixels, napari's world coordinates and the canvas."""

from typing import Any

import numpy as np
from napari.utils.transforms import Affine
from scipy import ndimage

from spinetrace.core.numerics.compiled import Array

TRANSFORM_EVENTS = ("scale", "translate", "rotate", "shear", "affine", "units")
"""Names of the layer events that change its data-to-world transform."""


def get_transform_options(layer: Any, ndim: int, shared_axis_count: int | None = None) -> dict[str, Any]:
    """Return the keyword arguments that align a new layer with an existing one.

    Parameters
    ----------
    layer : Any
        The reference layer.
    ndim : int
        Number of axes of the new layer.
    shared_axis_count : int | None
        Number of trailing axes to align. By default, as many as both layers have.

    Returns
    -------
    dict[str, Any]
        Values of "scale", "translate", "affine" and "units". Other axes get the identity transform.
    """
    shared_axis_count = shared_axis_count or min(ndim, layer.ndim)
    extra_axis_count = ndim - shared_axis_count
    affine = np.eye(ndim + 1)
    affine[extra_axis_count:, extra_axis_count:] = _compute_residual_affine(layer)[
        -shared_axis_count - 1 :, -shared_axis_count - 1 :
    ]
    return {
        "scale": (*[1] * extra_axis_count, *layer.scale[-shared_axis_count:]),
        "translate": (*[0] * extra_axis_count, *layer.translate[-shared_axis_count:]),
        "affine": affine,
        "units": (*["pixel"] * extra_axis_count, *layer.units[-shared_axis_count:]),
    }


def align_layer(layer: Any, image_layer: Any, shared_axis_count: int | None = None) -> None:
    """Give a layer the transform of an image. An aligned layer is not moved, so its own events may call this.

    Parameters
    ----------
    layer : Any
        The layer to modify.
    image_layer : Any
        The reference layer.
    shared_axis_count : int | None
        Number of trailing axes to align. By default, as many as both layers have.
    """
    current_options = get_transform_options(layer, layer.ndim)
    target_options = get_transform_options(image_layer, layer.ndim, shared_axis_count)
    layer.units = target_options.pop("units")
    if not all(
        np.allclose(value, current_options[name], rtol=1e-9, atol=1e-9) for name, value in target_options.items()
    ):
        for name, value in (target_options | {"rotate": np.eye(layer.ndim), "shear": np.eye(layer.ndim)}).items():
            setattr(layer, name, value)


def transform_points_to_image(points: Array, layer: Any, image_layer: Any) -> Array:
    """Map points from a layer's data coordinates to those of an image, through world coordinates.

    Parameters
    ----------
    points : Array
        (n, 2) YX, in the pixels of `layer`.
    layer, image_layer
        The source layer and the target layer.

    Returns
    -------
    Array
        (n, 2) YX, in the pixels of `image_layer`.
    """
    return np.asarray(
        Affine(affine_matrix=np.linalg.solve(_compute_plane_to_world(image_layer), _compute_plane_to_world(layer)))(
            points
        )
    )


def resample_to_image(values: Array, layer: Any, image_layer: Any, shape: tuple[int, ...]) -> Array:
    """Resample a layer's data onto an image's pixel grid, by nearest-neighbour interpolation.

    Parameters
    ----------
    values : Array
        (..., height, width) plane or stack of `layer`.
    layer, image_layer
        The source layer and the target layer.
    shape : tuple[int, ...]
        Height and width of the image.

    Returns
    -------
    Array
        (..., *shape). `values` itself if it has that shape and `layer` has no transform other than a scale.
    """
    is_transformed = layer.translate[-2:].any() or not np.allclose(
        _compute_residual_affine(layer), np.eye(layer.ndim + 1)
    )
    if values.shape[-2:] == shape and not is_transformed:
        return values
    matrix = np.eye(values.ndim + 1)
    matrix[-3:, -3:] = np.linalg.solve(_compute_plane_to_world(layer), _compute_plane_to_world(image_layer))
    return np.asarray(
        ndimage.affine_transform(values, matrix, output_shape=values.shape[:-2] + shape, order=0, mode="grid-constant")
    )


def is_yx_displayed(viewer: Any) -> bool:
    """Return whether the canvas of `viewer` shows the y and x axes, in either order."""
    return {viewer.dims.ndim - 2, viewer.dims.ndim - 1} <= set(viewer.dims.displayed)


def display_yx_axes(viewer: Any) -> None:
    """Reset the axis order of `viewer` if the user has rolled y or x off the canvas."""
    if not is_yx_displayed(viewer):
        viewer.dims.order = tuple(range(viewer.dims.ndim))


def set_camera_centre(viewer: Any, image_layer: Any, position_px: tuple[float, ...]) -> None:
    """Display the YX plane, and centre the camera on a position.

    Parameters
    ----------
    viewer : Any
        The napari viewer.
    image_layer : Any
        The layer that defines the coordinates.
    position_px : tuple[float, ...]
        Data coordinates of `image_layer`, ending in y and x.
    """
    display_yx_axes(viewer)
    world_position = (*[0] * viewer.dims.ndim, *image_layer.data_to_world(position_px))[-viewer.dims.ndim :]
    viewer.scene.camera.center = tuple(np.take(world_position, viewer.dims.displayed))


def compute_fit_zoom(viewer: Any, image_layer: Any, size_px: tuple[float, ...]) -> float:
    """Return the camera zoom at which a rectangle fills the canvas.

    Parameters
    ----------
    viewer : Any
        The napari viewer.
    image_layer : Any
        The layer that defines the coordinates.
    size_px : tuple[float, ...]
        Height and width of the rectangle, in the pixels of `image_layer`.
    """
    extent = np.abs(_compute_plane_to_world(image_layer)[:2, :2]) @ size_px
    is_transposed = viewer.dims.displayed[-1] < viewer.dims.displayed[-2]
    return float(min(np.divide(viewer.canvas.size, extent[::-1] if is_transposed else extent)))


def compute_visible_region(viewer: Any, image_layer: Any) -> tuple[Array, Array, Array]:
    """Return the region of the image plane that the canvas shows.

    Parameters
    ----------
    viewer : Any
        The napari viewer.
    image_layer : Any
        The layer that defines the coordinates.

    Returns
    -------
    corner_px, far_corner_px : ndarray, (2,)
        The minimum and the maximum row and column, which may be outside the image.
    zooms : ndarray, (2,)
        Screen pixels per image pixel, along the rows' axis and the columns' axis.
    """
    camera = viewer.scene.camera
    is_transposed = viewer.dims.displayed[-1] < viewer.dims.displayed[-2]
    order = [1, 0] if is_transposed else [0, 1]
    plane_to_world = _compute_plane_to_world(image_layer)
    world_to_plane = np.linalg.inv(plane_to_world)
    centre_px = (world_to_plane @ [*np.take(camera.center[-2:], order), 1])[:2]
    half_extent_px = np.abs(world_to_plane[:2, :2]) @ np.take(viewer.canvas.size, order) / (2 * camera.zoom)
    zooms = camera.zoom * np.linalg.norm(plane_to_world[:2, :2], axis=0)
    return centre_px - half_extent_px, centre_px + half_extent_px, zooms


def _compute_residual_affine(layer: Any) -> Array:
    """Return the homogeneous matrix of the part of the layer's transform that follows its scale and translation."""
    rotation_and_shear = Affine(rotate=layer.rotate, shear=layer.shear, translate=layer.translate, ndim=layer.ndim)
    inverse_translation = Affine(translate=-layer.translate, ndim=layer.ndim)
    return np.asarray(layer.affine.affine_matrix @ rotation_and_shear.affine_matrix @ inverse_translation.affine_matrix)


def _compute_plane_to_world(layer: Any) -> Array:
    """Return the (3, 3) homogeneous matrix from the layer's (row, column, 1) to world coordinates."""
    scale_and_translation = Affine(scale=layer.scale[-2:], translate=layer.translate[-2:])
    return np.asarray(_compute_residual_affine(layer)[-3:, -3:] @ scale_and_translation.affine_matrix)
