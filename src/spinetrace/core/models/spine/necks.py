"""Splits a spine into head and neck, and learns the prior that couples the two."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from spinetrace.core.models.spine.shape_grid import GRID_ORIGIN
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.distance import compute_signed_distance
from spinetrace.core.numerics.imaging import build_similarity_affine, warp_affine
from spinetrace.core.priors.learning import Partner, TrainingExample, learn_prior
from spinetrace.core.priors.shapes import ShapePrior

_UPSAMPLING = 3  # shapes are split on a raster this much finer than the shape grid
_NECK_GRID_SHAPE = 29, 23


class Parameters(NamedTuple):
    """Constants of the split. `_grid` means grid pixels."""

    opening_radius_fraction: float = 0.62  # of the head's radius: a disc this wide cannot pass through a neck
    min_neck_length_fraction: float = 0.45  # of the head's radius
    distance_penalty: float = 0.7  # depth per pixel from the given centre, so that a thick base is not the head
    neck_overlap_grid: float = 1.5  # of a neck with its head, so that their union has no gap
    neck_radius_grid: float = 4.0  # every neck is scaled to this radius of gyration
    max_example_count: int = 400  # the coupled prior is learned as a run starts, so it must be quick
    max_mode_count: int = 12  # of the head, and of the neck


PARAMETERS = Parameters()


def extract_head_mask(mask: Array, centre: Array | tuple[float, float]) -> Array:
    """Remove the neck from a spine's mask, by a morphological opening with a disc too wide for the neck.

    Parameters
    ----------
    mask : (height, width) ndarray of bool
        The whole spine.
    centre : (2,) array_like
        Approximate head position (y, x) in `mask`'s pixels.

    Returns
    -------
    (height, width) ndarray of bool
        The head. For a stubby spine this is `mask` itself.
    """
    depth = -compute_signed_distance(mask)
    rows, columns = np.indices(mask.shape)
    centre_distance = np.hypot(rows - centre[0], columns - centre[1])
    head_index = np.unravel_index(np.argmax(depth - PARAMETERS.distance_penalty * centre_distance), mask.shape)
    radius = PARAMETERS.opening_radius_fraction * float(depth[head_index])
    eroded_labels, _ = ndimage.label(depth >= radius)
    opening_distance = ndimage.distance_transform_edt(eroded_labels != eroded_labels[head_index]) - (radius + 0.5)
    residue_labels, residue_count = ndimage.label(mask & (opening_distance > 0))
    if not residue_count:
        return mask
    # The opening also removes the corners of a head or a base, but those residues are short.
    residue_lengths = np.r_[0, ndimage.maximum(opening_distance, residue_labels, np.arange(1, residue_count + 1))]
    if residue_lengths.max() < max(PARAMETERS.min_neck_length_fraction * depth[head_index] + 0.5 * radius, 1):
        return mask
    return np.asarray(mask & (residue_labels != residue_lengths.argmax()))


@lru_cache(2)
def build_head_neck_prior(spine_prior: ShapePrior) -> ShapePrior:
    """Learn a coupled prior by splitting each training shape into a head and a neck.

    Parameters
    ----------
    spine_prior : ShapePrior
        A prior over whole spines.

    Returns
    -------
    ShapePrior
        With two components: the head, then the neck.
    """
    examples: list[TrainingExample] = []
    stride = math.ceil(len(spine_prior.representatives) / PARAMETERS.max_example_count)
    for pair_index in spine_prior.representatives[::stride]:
        shapes = np.stack([spine_prior.before[pair_index], spine_prior.after[pair_index]])
        splits = [_split_shape(spine_prior.space.compute_distance(shape)) for shape in shapes]
        # Before, after, before: the transition is learned in both directions.
        heads, necks, neck_poses = (np.stack(arrays)[[0, 1, 0]] for arrays in zip(*splits, strict=True))
        class_name = spine_prior.class_names[spine_prior.classes[pair_index]]
        examples.append(TrainingExample(heads, class_name, len(examples) // 2, [Partner(necks, neck_poses)]))
    return learn_prior(examples, GRID_ORIGIN, max_mode_count=PARAMETERS.max_mode_count)


def _split_shape(distance: Array) -> tuple[Array, Array, Array]:
    """Return φ of the head, φ of the neck on its own grid, and the neck's pose."""
    fine_shape = (distance.shape[0] * _UPSAMPLING, distance.shape[1] * _UPSAMPLING)
    fine_distance = warp_affine(distance, np.eye(2, 3) / _UPSAMPLING, fine_shape, np.nan)
    mask = fine_distance <= max(fine_distance.min(), 0)
    origin = np.multiply(GRID_ORIGIN, _UPSAMPLING)
    head = extract_head_mask(mask, origin)
    neck = mask & ~head
    if not neck.any():  # a stubby spine's neck is the base of its head, so it adds nothing to the outline
        last_row = np.flatnonzero(mask.any(1))[-1]
        neck = mask & (np.arange(fine_shape[0])[:, None] > last_row - 2 * _UPSAMPLING)
    neck = mask & (compute_signed_distance(neck) < PARAMETERS.neck_overlap_grid * _UPSAMPLING)
    neck_pixels = np.argwhere(neck)
    centre = neck_pixels.mean(0)
    scale = np.sqrt(neck_pixels.var(0).sum() + 1) / (PARAMETERS.neck_radius_grid * _UPSAMPLING)
    neck_origin = (_NECK_GRID_SHAPE[0] // 2, _NECK_GRID_SHAPE[1] // 2)
    affine = build_similarity_affine(centre, 0.0, scale * _UPSAMPLING, neck_origin)
    aligned_neck = warp_affine(compute_signed_distance(neck), affine, _NECK_GRID_SHAPE, np.nan)
    neck_distance = aligned_neck / np.float32(scale * _UPSAMPLING)
    head_distance = compute_signed_distance(head)[::_UPSAMPLING, ::_UPSAMPLING] / _UPSAMPLING
    neck_pose = np.r_[(centre - origin) / _UPSAMPLING, 0, np.log(scale)]
    return head_distance, neck_distance, neck_pose
