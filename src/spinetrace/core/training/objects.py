"""Trains a prior from masks of arbitrary objects, or of groups of objects."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spinetrace.core.errors import InputError
from spinetrace.core.levelset.group import compute_relative_poses
from spinetrace.core.levelset.space import ANGLE, LOG_SCALE
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.distance import compute_signed_distance
from spinetrace.core.numerics.imaging import build_similarity_affine, warp_affine
from spinetrace.core.priors.learning import (
    Partner,
    TrainingExample,
    TrainingResult,
    cross_validate_dice,
    is_time_dependent,
    learn_prior,
)
from spinetrace.core.priors.masks import TrainingMask, deform_randomly
from spinetrace.core.priors.shapes import PoseStatistics
from spinetrace.core.settings import TrainingSettings

MIN_MASK_COUNT = 2
MAX_COMPONENT_COUNT = 12
_MAX_MEDIAN_RADIUS = 26  # grid pixels: larger objects are downsampled to this
_MARGIN = 7  # grid pixels around the largest object
_ANGLES = np.linspace(-np.pi, np.pi, 72, endpoint=False)


class Parameters(NamedTuple):
    """The constants of the shape space, augmentation and alignment."""

    total_mode_count: int = 43  # divided among a group's components; with the pose, a state has 48 elements
    min_mode_count: int = 19  # for each component
    target_shape_count: int = 240  # fewer shapes are augmented
    max_copy_count: int = 12  # deformed copies of each mask
    max_shape_count: int = 2400  # longer sequences are truncated, to bound the time
    copy_deformation: float = 0.035  # σ of the displacement in a copy, as a fraction of the radius
    frame_deformation: float = 0.02  # the same in one frame, for a single mask
    deformation_smoothing: float = 0.3  # σ of the Gaussian that smooths it, as a fraction of the radius
    min_angle_sigma: float = 0.1  # radians, even if all the masks have one orientation
    min_log_scale_sigma: float = 0.08  # even if they all have one size
    rotation_penalty: float = 0.03  # relative error per radian, so that a symmetric shape is not rotated
    max_rotated_error_ratio: float = 0.6  # masks are rotated only if that reduces their error to this fraction


PARAMETERS = Parameters()


class _AlignedSequence(NamedTuple):
    """One component's (frame_count, side, side) signed distances, and its (frame_count, 4) poses in grid pixels."""

    distances: Array
    poses: Array


def train_objects(masks: Sequence[TrainingMask], settings: TrainingSettings) -> TrainingResult:
    """Align masks to each other, augment them, and learn their shape prior and pose statistics.

    Parameters
    ----------
    masks : sequence of TrainingMask
        Boolean, or labelled from 1 with the components of a group.
    settings : TrainingSettings

    Raises
    ------
    InputError
        If the masks are too few, differ in their labels, or differ in length while `time_points` is "separate".
    """
    component_count = _count_components(masks)
    lengths = {len(mask.frames) for mask in masks}
    max_length = max(PARAMETERS.max_shape_count // len(masks), 2)
    has_time_points = len(lengths) == 1 and 2 < min(lengths) <= PARAMETERS.max_shape_count // len(masks)
    if settings.time_points == "separate" and not has_time_points and lengths != {2}:
        raise InputError(
            "A training set for each time point needs sequences that all have one length, from 2 to "
            f"{max_length} frames. Their lengths are {sorted(lengths)}."
        )

    sequences_by_component = [
        [[frame == label for frame in mask.frames[:max_length]] for mask in masks]
        for label in range(1, component_count + 1)
    ]
    median_radius = max(
        np.median([_measure_radius(frames[0]) for frames in sequences]) for sequences in sequences_by_component
    )
    zoom = min(_MAX_MEDIAN_RADIUS / float(median_radius), 1.0)
    aligned_by_component = [_align_sequences(sequences, zoom) for sequences in sequences_by_component]
    class_names = [mask.class_name or "object" for mask in masks]
    examples = [
        _build_example([aligned[source] for aligned in aligned_by_component], class_name, source)
        for source, class_name in enumerate(class_names)
    ]
    examples = _augment_examples(examples, add_copies=settings.augment)

    height, width = examples[0].distances.shape[1:]
    mode_count = max(PARAMETERS.total_mode_count // component_count, PARAMETERS.min_mode_count)
    prior = learn_prior(examples, (height // 2, width // 2), settings.distance, mode_count)
    first_poses = np.array([sequence.poses[0] for aligned in aligned_by_component for sequence in aligned])
    prior = replace(prior, pose_statistics=_estimate_pose_statistics(first_poses, zoom))
    if has_time_points and settings.time_points != "pooled":
        pair_count = min(lengths) - 1
        times = np.tile(np.arange(pair_count), len(examples))
        sources = np.repeat([example.source for example in examples], pair_count)
        if settings.time_points == "separate" or is_time_dependent(prior, times, sources):
            prior = replace(prior, times=times)
    elif settings.time_points == "separate":  # every sequence is one pair
        prior = replace(prior, times=np.zeros(len(examples), int))
    class_counts = dict(sorted(Counter(class_names).items()))
    return TrainingResult(prior, class_counts, 0.0, cross_validate_dice(prior, examples, len(masks)))


def _count_components(masks: Sequence[TrainingMask]) -> int:
    """Return the number of labels, after checking that every mask has the same number."""
    if len(masks) < MIN_MASK_COUNT:
        raise InputError(f"Training needs at least {MIN_MASK_COUNT} masks. There are {len(masks)}.")
    component_count = Counter(int(mask.frames[0].max()) for mask in masks).most_common(1)[0][0]
    for mask in masks:
        if mask.frames[0].max() != component_count:
            raise InputError(
                f"{mask.name} has {mask.frames[0].max()} objects, and most masks have {component_count}. "
                "Give every mask the same labels, or exclude this one."
            )
    if masks[0].objects == "group" and not 2 <= component_count <= MAX_COMPONENT_COUNT:
        raise InputError(
            f"The masks have {component_count} values. "
            f"A group needs the values 1 to n, with n from 2 to {MAX_COMPONENT_COUNT}."
        )
    return component_count


def _measure_radius(mask: Array) -> float:
    """Return the radius in pixels of a circle about the centroid that encloses `mask`."""
    pixels = np.argwhere(mask)
    return float(np.hypot(*(pixels - pixels.mean(0)).T).max() + 1)


def _estimate_pose_statistics(poses: Array, zoom: float) -> PoseStatistics:
    """Return the circular standard deviation of the angles, and that of the log scales, each with its floor."""
    resultant_length = abs(np.exp(1j * poses[:, ANGLE]).mean())
    angle_sigma = math.sqrt(-2 * math.log(max(resultant_length, 1e-3)))
    return PoseStatistics(
        zoom,
        math.hypot(angle_sigma, PARAMETERS.min_angle_sigma),
        math.hypot(poses[:, LOG_SCALE].std(), PARAMETERS.min_log_scale_sigma),
    )


def _align_sequences(sequences: Sequence[Sequence[Array]], zoom: float) -> list[_AlignedSequence]:
    """Normalise the position, scale and angle of one component's sequences, on a common grid.

    Each sequence keeps one scale and angle, so that growth and rotation are part of what the prior predicts.
    """
    centroids = []
    log_radii = []
    for frames in sequences:
        pixels_by_frame = [np.argwhere(frame) for frame in frames]
        centroids.append(np.array([pixels.mean(0) for pixels in pixels_by_frame]))
        log_radii.append(np.mean([0.5 * np.log(pixels.var(0).sum() + 1) for pixels in pixels_by_frame]))
    scales = np.exp(np.array(log_radii) - np.median(log_radii))
    radii = [max(map(_measure_radius, frames)) * zoom / scale for frames, scale in zip(sequences, scales, strict=True)]
    half_side = min(math.ceil(max(radii)), 2 * _MAX_MEDIAN_RADIUS) + _MARGIN
    paddings = [math.ceil(2 * half_side * scale / zoom) for scale in scales]

    def compute_padded_distance(index: int, frame: int) -> Array:
        """Return φ of one frame of sequence `index`, padded so that it covers the rotated grid."""
        return compute_signed_distance(np.pad(sequences[index][frame], paddings[index]))

    first_distances = [compute_padded_distance(index, 0) for index in range(len(sequences))]

    def resample_distance(index: int, frame: int, angle: float, stride: int = 1) -> Array:
        """Return that φ in grid pixels, at every `stride`-th pixel of the common grid."""
        pixels_per_grid_pixel = scales[index] / zoom
        origin = half_side / stride, half_side / stride
        centroid = centroids[index][frame] + paddings[index]
        affine = build_similarity_affine(centroid, angle, stride * pixels_per_grid_pixel, origin)
        distance = first_distances[index] if frame == 0 else compute_padded_distance(index, frame)
        side = 2 * half_side // stride + 1
        return np.asarray(warp_affine(distance, affine, (side, side), np.nan) / np.float32(pixels_per_grid_pixel))

    # The angles are searched on a grid that is three times coarser.
    rotated = np.array(
        [[resample_distance(index, 0, angle, 3).ravel() for angle in _ANGLES] for index in range(len(sequences))]
    )
    aligned = []
    for index, angle in enumerate(_estimate_angles(np.clip(0.5 - rotated / 3, 0, 1))):
        distances = np.stack([resample_distance(index, frame, angle) for frame in range(len(sequences[index]))])
        angles_and_log_scales = np.full((len(distances), 2), [angle, np.log(scales[index])])
        aligned.append(_AlignedSequence(distances, np.hstack([centroids[index] * zoom, angles_and_log_scales])))
    return aligned


def _estimate_angles(soft_masks: Array) -> Array:
    """Align (mask_count, angle_count, pixel_count) rotated masks to their iterated mean, and return their angles.

    All the angles are 0 unless rotation makes the masks much more similar than they were as saved.
    """
    mask_indices = np.arange(len(soft_masks))
    unrotated = soft_masks[:, len(_ANGLES) // 2]
    template = unrotated[((unrotated - unrotated.mean(0)) ** 2).sum(1).argmin()]
    for _ in range(3):
        errors = ((soft_masks - template) ** 2).sum(2) * (1 + PARAMETERS.rotation_penalty * np.abs(_ANGLES))
        angle_indices = errors.argmin(1)
        template = soft_masks[mask_indices, angle_indices].mean(0)
    rotated_error = _compute_neighbour_error(soft_masks[mask_indices, angle_indices])
    if rotated_error > PARAMETERS.max_rotated_error_ratio * _compute_neighbour_error(unrotated):
        return np.zeros(len(soft_masks))
    return np.asarray(_ANGLES[angle_indices])


def _compute_neighbour_error(shapes: Array) -> float:
    """Return the mean squared distance from each shape to the nearest tenth of the others."""
    squared_norms = (shapes**2).sum(1)
    squared_distances = squared_norms + squared_norms[:, None] - 2 * shapes @ shapes.T
    return float(np.sort(squared_distances, axis=1)[:, 1 : 2 + len(shapes) // 10].mean())


def _build_example(components: Sequence[_AlignedSequence], class_name: str, source: int) -> TrainingExample:
    """Combine the components of one mask, with poses relative to the first."""
    poses_by_frame = np.stack([component.poses for component in components], 1)
    relative_poses = np.stack([compute_relative_poses(poses) for poses in poses_by_frame], 1)
    partners = [
        Partner(component.distances, poses) for component, poses in zip(components[1:], relative_poses, strict=True)
    ]
    return TrainingExample(components[0].distances, class_name, source, partners)


def _augment_examples(examples: list[TrainingExample], *, add_copies: bool) -> list[TrainingExample]:
    """Append deformed copies if there are few shapes, and give every single mask a second frame."""
    rng = np.random.default_rng(0)
    if add_copies:
        shape_count = sum(len(example.distances) for example in examples)
        copy_count = min(PARAMETERS.target_shape_count // shape_count, PARAMETERS.max_copy_count)
        examples = examples + [
            _deform_example(example, PARAMETERS.copy_deformation, rng)
            for _ in range(copy_count)
            for example in examples
        ]
    return [example if len(example.distances) > 1 else _append_deformed_frame(example, rng) for example in examples]


def _deform_example(example: TrainingExample, relative_amplitude: float, rng: np.random.Generator) -> TrainingExample:
    """Deform each component independently, by `relative_amplitude` times its radius."""

    def deform_component(distances: Array) -> Array:
        """Deform all the frames of one component with one displacement field."""
        radius = distances.shape[1] / 2 - _MARGIN
        return deform_randomly(distances, relative_amplitude * radius, PARAMETERS.deformation_smoothing * radius, rng)

    partners = [replace(partner, distances=deform_component(partner.distances)) for partner in example.partners]
    return replace(example, distances=deform_component(example.distances), partners=partners)


def _append_deformed_frame(example: TrainingExample, rng: np.random.Generator) -> TrainingExample:
    """Make a pair of a single mask and a slightly deformed copy."""
    deformed = _deform_example(example, PARAMETERS.frame_deformation, rng)
    partners = [
        Partner(np.vstack([partner.distances, deformed_partner.distances]), partner.poses[[0, 0]])
        for partner, deformed_partner in zip(example.partners, deformed.partners, strict=True)
    ]
    return replace(example, distances=np.vstack([example.distances, deformed.distances]), partners=partners)
