"""Finds the measurements that a change of segmentations or seeds makes out of date.

A spine's measurements depend on its segmentation, on its seed, which selects the reference, and on the segmentations of
its neighbours in that frame. The result is pending work, so that measuring again afterwards changes nothing.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

import numpy as np

from spinetrace.core.image.measurement_records import SpineMeasurement
from spinetrace.core.image.segmentation import Segmentation
from spinetrace.core.image.series import Series
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.tracking.job import ALL_FRAMES, MEASURE_ONLY
from spinetrace.project.change import Change
from spinetrace.project.state import ProjectState

_MAX_NEIGHBOUR_DISTANCE_UM = 1.5  # between bounding boxes: beyond it, spines add no intensity to each other


def invalidate_after_edit(state: ProjectState, series: Series, change: Change) -> Change:
    """Return the pending measurements that follow from an edit.

    Parameters
    ----------
    state : ProjectState
        The state before the edit.
    series : Series
        Provides the frame count and the pixel size.
    change : Change
        The edit, which has not been applied to `state`.

    Returns
    -------
    Change
        Pending work to add to `change`.
    """
    cells = []
    changes_by_frame = defaultdict[int, dict[int, Segmentation | None]](dict)
    for (spine, frame), segmentation in change.segmentations.items():
        changes_by_frame[frame][spine] = segmentation
    for spine, seed in change.seeds.items():
        if seed is not state.seeds.get(spine):
            cells += [(spine, frame) for frame in range(len(series))]
    for (spine, pending_frame), is_pending in change.pending.items():
        if is_pending and pending_frame == ALL_FRAMES:
            # Tracking skips checked segmentations, but the shafts or the landmarks may have changed.
            spine_cells = ((spine, frame) for frame in range(len(series)))
            cells += [
                cell for cell in spine_cells if cell in state.segmentations and state.segmentations[cell].is_checked
            ]
    for frame, segmentations in changes_by_frame.items():
        previous_segmentations = state.get_frame_segmentations(frame)
        changed_segmentations = {
            spine: segmentation
            for spine, segmentation in segmentations.items()
            if not _is_same_region(previous_segmentations.get(spine), segmentation)
        }
        regions = [*changed_segmentations.values(), *map(previous_segmentations.get, changed_segmentations)]
        # A neighbour's intensity changes, and its own neighbours subtract that.
        regions += [
            previous_segmentations[spine] for spine in _find_neighbours(series, previous_segmentations, regions)
        ]
        cells += [
            (spine, frame)
            for spine in (*changed_segmentations, *_find_neighbours(series, previous_segmentations, regions))
        ]
    outdated_cells = (
        cell for cell in cells if _is_measured(change.segmentations.get(cell, state.segmentations.get(cell)))
    )
    scheduled_items = _schedule_cells(state, outdated_cells).pending
    return Change(pending={item: frames for item, frames in scheduled_items.items() if item not in change.pending})


def invalidate_after_update(
    state: ProjectState,
    series: Series,
    frame: int,
    computed_segmentations: Mapping[int, Segmentation],
    stored_segmentations: Mapping[int, Segmentation],
) -> Change:
    """Return the pending measurements that follow from one update of a job.

    Parameters
    ----------
    state : ProjectState
        The state before the update.
    series : Series
        Provides the pixel size.
    frame : int
        The frame of the update.
    computed_segmentations : Mapping[int, Segmentation]
        Those that the job measured together in `frame`, by spine.
    stored_segmentations : Mapping[int, Segmentation]
        Those that replace the ones in `state`. They differ from the computed ones where the user edited meanwhile.

    Returns
    -------
    Change
        Pending work for the neighbours of the masks that changed.
    """
    previous_segmentations = state.get_frame_segmentations(frame)
    current_segmentations = previous_segmentations | dict(stored_segmentations)
    changed_spines = [
        spine
        for spine in stored_segmentations
        if not _is_same_region(previous_segmentations.get(spine), stored_segmentations[spine])
    ]
    unchanged_segmentations = {
        spine: segmentation
        for spine, segmentation in previous_segmentations.items()
        if spine not in stored_segmentations
    }
    spines = _find_neighbours(
        series,
        unchanged_segmentations,
        [*map(stored_segmentations.get, changed_spines), *map(previous_segmentations.get, changed_spines)],
    )
    overridden_spines = [
        spine
        for spine in computed_segmentations
        if not _is_same_region(computed_segmentations[spine], current_segmentations.get(spine))
    ]
    spines += _find_neighbours(
        series,
        stored_segmentations,
        [*map(computed_segmentations.get, overridden_spines), *map(current_segmentations.get, overridden_spines)],
    )
    return _schedule_cells(state, ((spine, frame) for spine in spines if _is_measured(current_segmentations[spine])))


def update_measurements(fixed_segmentation: Segmentation, measured_segmentation: Segmentation) -> Segmentation:
    """Copy new measurements to a segmentation that the user fixed.

    Parameters
    ----------
    fixed_segmentation : Segmentation
        An accepted one keeps its measurements unless its reference or the PSF changed, and always its pooled values.
    measured_segmentation : Segmentation
        The same mask, measured again.

    Returns
    -------
    Segmentation
        `fixed_segmentation` with the measurements that apply.
    """
    updated_segmentation = replace(
        fixed_segmentation,
        is_saturated=measured_segmentation.is_saturated,
        class_probabilities=measured_segmentation.class_probabilities,
        diagnostics=measured_segmentation.diagnostics,
        measurement=measured_segmentation.measurement,
    )
    old_measurement = fixed_segmentation.current_measurement
    new_measurement = measured_segmentation.current_measurement
    if (
        fixed_segmentation.source == "drawn"
        or old_measurement is None
        or new_measurement is None
        or old_measurement.accepted_aperture_factor is None
    ):
        return updated_segmentation
    if np.allclose(_get_calibration(old_measurement), _get_calibration(new_measurement), equal_nan=True):
        return fixed_segmentation
    new_measurement = replace(
        new_measurement,
        accepted_aperture_factor=old_measurement.accepted_aperture_factor,
        neck_length_px=old_measurement.neck_length_px,
    )
    return replace(
        updated_segmentation, measurement=new_measurement, class_probabilities=fixed_segmentation.class_probabilities
    )


def _get_calibration(measurement: SpineMeasurement) -> Array:
    """Return (3,) float64: the values that depend on the reference or on the PSF, with NaN for None."""
    return np.array([measurement.reference_intensity, measurement.shaft_thickness_px, measurement.neck_width_px], float)


def _is_measured(segmentation: Segmentation | None) -> bool:
    """Return whether it has a current measurement. Photometry 1 is preserved until the spine itself is corrected."""
    return segmentation is not None and segmentation.state == "present" and segmentation.current_measurement is not None


def _is_same_region(first: Segmentation | None, second: Segmentation | None) -> bool:
    """Return whether both have the identical mask object, or neither has a mask."""
    return (first and first.mask) is (second and second.mask)


def _find_neighbours(
    series: Series, segmentations: Mapping[int, Segmentation], regions: Collection[Segmentation | None]
) -> list[int]:
    """Return the spines of `segmentations` whose masks are within `_MAX_NEIGHBOUR_DISTANCE_UM` of any of `regions`."""
    region_boxes = _get_boxes(regions)
    if not len(region_boxes):
        return []
    spines = [spine for spine, segmentation in segmentations.items() if segmentation.mask]
    boxes = _get_boxes(map(segmentations.get, spines))[:, None]
    distances_px = np.maximum(boxes[..., :2] - region_boxes[:, 2:], region_boxes[:, :2] - boxes[..., 2:])
    is_neighbour = (distances_px * series.grid.pixel_sizes < _MAX_NEIGHBOUR_DISTANCE_UM).all(2).any(1)
    return [spines[index] for index in np.flatnonzero(is_neighbour)]


def _get_boxes(segmentations: Iterable[Segmentation | None]) -> Array:
    """Return (n, 4): top, left, bottom and right of each mask, in pixels."""
    masks = (segmentation.mask for segmentation in segmentations if segmentation and segmentation.mask)
    return np.array([(mask.top, mask.left, mask.bottom, mask.right) for mask in masks], int).reshape(-1, 4)


def _schedule_cells(state: ProjectState, cells: Iterable[tuple[int, int]]) -> Change:
    """Return the change that adds each (spine, frame) of `cells` to the pending measurements."""
    frames_by_spine = defaultdict[int, set[int]](set)
    for spine, frame in cells:
        frames_by_spine[spine].add(frame)
    change = Change()
    for spine, frames in frames_by_spine.items():
        pending_frames = state.pending.get((spine, MEASURE_ONLY), frozenset())
        change.pending[spine, MEASURE_ONLY] = (
            pending_frames if isinstance(pending_frames, bool) else pending_frames | frames
        )
    return change
