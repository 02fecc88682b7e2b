"""Converts the level set of each object into masks that share no pixel."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from skimage.measure import find_contours

from spinetrace.core.image.grid import MICRON, Grid
from spinetrace.core.image.segmentation import Segmentation
from spinetrace.core.levelset.group import AnyShapeSpace
from spinetrace.core.numerics.compiled import Array, jit
from spinetrace.core.numerics.patch import Patch, find_overlapping_patches
from spinetrace.core.tracking.interval import TrackingInterval

_OUTSIDE_DISTANCE_GRID = np.float32(1.0 * MICRON)

MaskBuilder = Callable[[Array, Array, tuple[int, int], float], Array]
"""Builds a mask from φ, the allowed pixels, the head's pixel index, and the number of grid pixels per image pixel."""


class Parameters(NamedTuple):
    """The parameters for blending the results from two anchors."""

    min_dice: float = 0.55  # above which two masks are of the same object
    conflict_confidence_factor: float = 0.5  # applied to the confidence if they are not
    blend_radius_grid: float = 0.3 * MICRON  # the signed distance of the existing mask is truncated at this


PARAMETERS = Parameters()


class CandidateMask(NamedTuple):
    """An object's segmentation before overlaps with its neighbours are resolved.

    Attributes
    ----------
    segmentation : Segmentation
        The result, apart from its final mask.
    signed_distance : Patch or None
        φ in grid pixels, sampled on the image's pixels. None if the spine is absent.
    """

    segmentation: Segmentation
    signed_distance: Patch | None


def blend_anchor_results(
    interval: TrackingInterval, grid: Grid, frame: int, candidate: CandidateMask, existing: Segmentation | None
) -> CandidateMask:
    """Combine the result of one interval with the result that was tracked from the opposite anchor.

    Parameters
    ----------
    interval : TrackingInterval
        The interval that produced `candidate`.
    grid : Grid
        The working grid of the series.
    frame : int
        The frame index.
    candidate : CandidateMask
        The new result. Its signed distance may be modified in place.
    existing : Segmentation or None
        The result that the frame already has.

    Returns
    -------
    CandidateMask
        The weighted mean if the masks agree. Otherwise the result from the nearer start, with reduced confidence.
    """
    weight = interval.get_blend_weight(frame)
    is_nearest = interval.is_nearest_start(frame)
    if existing is None or (weight == 1 and is_nearest):
        return candidate
    radius = PARAMETERS.blend_radius_grid
    existing_distance = existing.mask and grid.compute_pixel_signed_distance(existing.mask, radius)
    distance = candidate.signed_distance
    confidence = candidate.segmentation.confidence
    if distance and existing_distance:
        cropped = distance.crop_image(
            existing_distance.values, existing_distance.top, existing_distance.left, _OUTSIDE_DISTANCE_GRID
        )
        intersection = np.count_nonzero((distance.values < 0) & (cropped < 0))
        area_sum = np.count_nonzero(distance.values < 0) + np.count_nonzero(existing_distance.values < 0)
        if 2 * intersection > PARAMETERS.min_dice * area_sum:
            distance.values[:] = weight * distance.values + (1 - weight) * np.minimum(cropped, radius)
            blended_confidence = weight * confidence + (1 - weight) * existing.confidence
            return CandidateMask(replace(candidate.segmentation, confidence=blended_confidence), distance)
    elif not distance and not existing_distance:
        return candidate
    selected = candidate if is_nearest else CandidateMask(existing, existing_distance)
    reduced_confidence = PARAMETERS.conflict_confidence_factor * min(confidence, existing.confidence)
    measurement = selected.segmentation.measurement and selected.segmentation.measurement.clear_volume()
    segmentation = replace(selected.segmentation, confidence=reduced_confidence, measurement=measurement)
    return CandidateMask(segmentation, selected.signed_distance)


def extract_contours(space: AnyShapeSpace, grid: Grid, states: Array) -> list[Array]:
    """Return the zero level sets of `states`, each as (n, 2) y and x in image pixels.

    Parameters
    ----------
    space : AnyShapeSpace
        Maps a state to its level set.
    grid : Grid
        The working grid of the series.
    states : ndarray, shape (states, state_size)
        The shapes to draw.
    """
    patches = [space.rasterize_distance(state, 1.0, 1.0) for state in states]
    return [
        grid.to_pixels(line + np.array([top, left]))
        for top, left, distance in patches
        for line in find_contours(distance, 0)
    ]


def resolve_overlaps(
    candidates: Mapping[int, CandidateMask],
    known_segmentations: Mapping[int, Segmentation],
    grid: Grid,
    build_mask: MaskBuilder,
) -> dict[int, Segmentation]:
    """Assign each pixel to the spine with the lowest φ, unless a known mask contains it.

    Parameters
    ----------
    candidates : mapping of int to CandidateMask
        The new results in one frame, by spine.
    known_segmentations : mapping of int to Segmentation
        The existing results in that frame. Those that are fixed override their candidates.
    grid : Grid
        The working grid of the series.
    build_mask : MaskBuilder
        Thresholds φ within the allowed pixels.

    Returns
    -------
    dict of int to Segmentation
        By spine. Fixed segmentations are omitted, except drawn ones, which still have to be measured.
    """
    fixed = {
        spine: known_segmentations[spine]
        for spine in candidates
        if spine in known_segmentations and known_segmentations[spine].is_fixed
    }
    candidates = {spine: candidate for spine, candidate in candidates.items() if spine not in fixed}
    known_masks = {
        spine: segmentation.mask
        for spine, segmentation in known_segmentations.items()
        if segmentation.mask and spine not in candidates
    }
    distances = {
        spine: candidate.signed_distance for spine, candidate in candidates.items() if candidate.signed_distance
    }
    neighbours = find_overlapping_patches([*distances.values(), *known_masks.values()])
    spines = [*distances, *known_masks]
    height, width = grid.image_shape
    segmentations = {spine: candidate.segmentation for spine, candidate in candidates.items()}
    for index, (spine, distance) in enumerate(distances.items()):
        allowed = np.zeros(distance.values.shape, bool)
        allowed[
            max(-distance.top, 0) : max(height - distance.top, 0),
            max(-distance.left, 0) : max(width - distance.left, 0),
        ] = True
        for neighbour_index in neighbours[index]:
            neighbour = spines[neighbour_index]
            if not segmentations[spine].has_common_slice(
                segmentations.get(neighbour) or known_segmentations[neighbour]
            ):
                continue
            if neighbour in known_masks:
                allowed &= ~distance.crop_patch(known_masks[neighbour])
            elif neighbour != spine:
                neighbour_distance = distances[neighbour]
                _exclude_neighbour_pixels(
                    allowed,
                    distance.values,
                    neighbour_distance.values,
                    distance.top - neighbour_distance.top,
                    distance.left - neighbour_distance.left,
                    neighbour < spine,
                )
        head_index = (
            round(segmentations[spine].position.y_px) - distance.top,
            round(segmentations[spine].position.x_px) - distance.left,
        )
        mask = build_mask(distance.values, allowed, head_index, grid.zoom)
        segmentation = replace(segmentations[spine], mask=Patch.from_mask(mask, distance.top, distance.left))
        segmentations[spine] = (
            segmentation if segmentation.mask else replace(segmentation, state="unobservable", confidence=0.0)
        )
    return segmentations | {
        spine: segmentation for spine, segmentation in fixed.items() if segmentation.source == "drawn"
    }


@jit
def _exclude_neighbour_pixels(
    allowed: Array, distance: Array, neighbour_distance: Array, row_offset: int, column_offset: int, loses_ties: bool
) -> None:
    """Clear `allowed` inside the neighbour, wherever its φ is the lower one."""
    for row in range(max(-row_offset, 0), min(distance.shape[0], neighbour_distance.shape[0] - row_offset)):
        for column in range(
            max(-column_offset, 0), min(distance.shape[1], neighbour_distance.shape[1] - column_offset)
        ):
            value = distance[row, column]
            neighbour_value = neighbour_distance[row + row_offset, column + column_offset]
            allowed[row, column] &= (
                neighbour_value > 0 or value < neighbour_value or (value == neighbour_value and not loses_ties)
            )
