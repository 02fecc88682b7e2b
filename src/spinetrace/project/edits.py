"""The user's edits of a project. Each public function but `find_spine_at` is one undo step."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from spinetrace.core.errors import InputError
from spinetrace.core.image.position import Position
from spinetrace.core.image.segmentation import PresenceState, Seed, Segmentation
from spinetrace.core.measure.experiment import Experiment
from spinetrace.core.measure.pooling import freeze_pooled_measurements
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.tracking.job import MEASURE_ONLY
from spinetrace.project.change import Change
from spinetrace.project.change_builders import (
    accept_segmentation,
    build_addition_change,
    build_anchor_change,
    build_overpainting_change,
    build_removal_change,
    build_retracking_change,
    build_stimulus_removal_change,
    estimate_drawn_extent,
    get_segmentation_or_absent,
    get_segmentations,
    require_spines,
)
from spinetrace.project.head_conflicts import SAME_HEAD_RADIUS_UM, check_distinct_heads, is_same_head
from spinetrace.project.overlaps import subtract_masks
from spinetrace.project.project import Project
from spinetrace.project.state import EXPERIMENT_KEY, GAINS_KEY
from spinetrace.project.validation import check_mask_size, check_reference, check_seed, check_stimulus


def add_spine(project: Project, seed: Seed) -> int:
    """Add a spine, and schedule its tracking if tracking has begun.

    Parameters
    ----------
    project : Project
        Modified in place.
    seed : Seed
        A position on its head, optionally with an initial mask.

    Returns
    -------
    int
        The new spine's number.

    Raises
    ------
    InputError
        If `seed` is outside the series or on another spine's head, or its mask is too large.
    """
    spine = project.get_next_spine_number()
    check_seed(spine, seed, project.series)
    if other_spine := find_spine_at(project, seed):
        raise InputError(f"That is spine {other_spine} already. One click a spine is enough.")
    if seed.initial_mask:
        check_mask_size(spine, seed.initial_mask, project.series)
    project.apply_edit(
        f"Added spine {spine} in frame {seed.frame}",
        Change(seeds={spine: seed}) | build_retracking_change(project, spine),
    )
    return spine


def find_spine_at(
    project: Project, seed: Seed, radius_um: float = SAME_HEAD_RADIUS_UM, ignored_spine: int = 0
) -> int | None:
    """Find the spine whose head or seed is at a position.

    Parameters
    ----------
    project : Project
        The project to search.
    seed : Seed
        The frame and the position.
    radius_um : float
        The maximum lateral distance.
    ignored_spine : int
        A spine to skip, or 0 for none.

    Returns
    -------
    int or None
        The first spine that matches, or None.
    """
    project_state = project.state
    series = project.series
    heads: dict[int, Seed | Segmentation] = {
        spine: spine_seed for spine, spine_seed in project_state.seeds.items() if spine_seed.frame == seed.frame
    }
    heads |= {
        spine: segmentation
        for spine, segmentation in project_state.get_frame_segmentations(seed.frame).items()
        if segmentation.mask
    }
    heads.pop(ignored_spine, None)
    return next((spine for spine, head in heads.items() if is_same_head(head, seed, series, radius_um)), None)


def set_landmarks(project: Project, landmarks: Mapping[tuple[int, int], Position]) -> None:
    """Replace the registration landmarks. They take effect in the next tracking job.

    Parameters
    ----------
    project : Project
        Modified in place.
    landmarks : Mapping[tuple[int, int], Position]
        All positions, by (landmark number, frame).
    """
    old_landmarks = project.state.landmarks
    changed_keys = [key for key in {*old_landmarks, *landmarks} if old_landmarks.get(key) != landmarks.get(key)]
    change = Change(landmarks={key: landmarks.get(key) for key in changed_keys})
    project.apply_edit("Updated the landmarks", change)


def set_experiment(project: Project, experiment: Experiment | None) -> None:
    """Set or remove the stimulation experiment.

    Parameters
    ----------
    project : Project
        Modified in place.
    experiment : Experiment or None
        None removes the stimulus.

    Raises
    ------
    InputError
        If a stimulated spine does not exist, or the stimulus is outside the series.
    """
    if experiment == project.state.experiment:
        return
    if experiment:
        require_spines(project, *experiment.stimulated)
        check_stimulus(experiment, project.series)
    description = (
        f"Set the stimulus at {experiment.stimulus:g} {project.series.time_unit}"
        if experiment
        else "Removed the stimulus"
    )
    if experiment and experiment.stimulated:
        description += f", on spine {', '.join(map(str, experiment.stimulated))}"
    project.apply_edit(description, Change(experiments={EXPERIMENT_KEY: experiment}))


def set_gains_sought(project: Project, gains_sought: bool) -> None:
    """Record whether every later frame was searched for new spines.

    Parameters
    ----------
    project : Project
        Modified in place.
    gains_sought : bool
        Gains are counted only if it is True.
    """
    if gains_sought != project.state.gains_sought:
        description = "Included gains in the counts" if gains_sought else "Excluded gains from the counts"
        project.apply_edit(description, Change(searches={GAINS_KEY: gains_sought}))


def add_seeds(project: Project, seeds: Mapping[int, Seed]) -> None:
    """Add several spines with given numbers.

    Parameters
    ----------
    project : Project
        Modified in place.
    seeds : Mapping[int, Seed]
        Validated seeds, by spine number.

    Raises
    ------
    InputError
        If a number is already in use.
    """
    if existing_spines := sorted(seeds.keys() & project.state.seeds.keys()):
        raise InputError(
            f"There is a spine {existing_spines[0]} already. Delete it, or give the new seeds other numbers."
        )
    project.apply_edit(f"Added {len(seeds)} spines", build_addition_change(project, seeds))


def move_seed(project: Project, spine: int, seed: Seed) -> None:
    """Replace a spine's seed, and schedule its tracking if tracking has begun.

    Parameters
    ----------
    project : Project
        Modified in place.
    spine : int
        The spine number.
    seed : Seed
        The new frame and position.

    Raises
    ------
    InputError
        If `seed` is outside the series or on another spine's head.
    """
    check_seed(spine, seed, project.series)
    if other_spine := find_spine_at(project, seed, ignored_spine=spine):
        raise InputError(f"That is spine {other_spine} already. Put the seed of spine {spine} on another head.")
    project.apply_edit(
        f"Moved the seed of spine {spine}", Change(seeds={spine: seed}) | build_retracking_change(project, spine)
    )


def delete_spines(project: Project, spines: Sequence[int]) -> None:
    """Delete spines. A deleted proposal is recorded, so that the detector does not propose it again.

    Parameters
    ----------
    project : Project
        Modified in place.
    spines : Sequence[int]
        The spine numbers.
    """
    change = build_stimulus_removal_change(project, spines)
    for spine in spines:
        change |= build_removal_change(project, spine)
        if (seed := project.state.seeds.get(spine)) and seed.is_proposed:
            change.rejected_seeds[seed.frame, seed.position.y_px, seed.position.x_px] = seed
    project.apply_edit(f"Deleted spine {', '.join(map(str, spines))}", change)


def redraw_masks(project: Project, masks: Mapping[tuple[int, int], Patch | None], z: int = 0) -> None:
    """Make each drawn mask an anchor, and remove its pixels from the other spines.

    Parameters
    ----------
    project : Project
        Modified in place.
    masks : Mapping[tuple[int, int], Patch or None]
        By (spine, frame). None marks the spine absent. An unknown spine number adds a spine.
    z : int
        In a z-stack, the slice in which the masks were drawn. Each mask applies to all slices of its spine.

    Raises
    ------
    InputError
        If a mask is too large, or a spine number is out of range.
    """
    project_state = project.state
    change = Change()
    for (spine, frame), mask in masks.items():
        old_segmentation = project_state.segmentations.get((spine, frame))
        if mask is None:
            if old_segmentation:
                change.segmentations[spine, frame] = old_segmentation.apply_user_state("absent")
            continue
        check_mask_size(spine, mask, project.series)
        anchor = Segmentation.from_drawn_mask(mask, estimate_drawn_extent(project, old_segmentation, z))
        change |= build_anchor_change(spine, frame, anchor)
        if spine not in project_state.seeds and spine not in change.seeds:
            change.seeds[spine] = Seed(frame, anchor.position)
        for other_spine, stored_neighbour in project_state.get_frame_segmentations(frame).items():
            if (other_spine, frame) in masks:
                continue
            neighbour = change.segmentations.get((other_spine, frame)) or stored_neighbour
            trimmed_neighbour = subtract_masks(neighbour, [anchor])
            if trimmed_neighbour is not neighbour:
                change |= build_overpainting_change(other_spine, frame, neighbour, trimmed_neighbour)
    spines, frames = (", ".join(map(str, sorted(set(numbers)))) for numbers in zip(*masks, strict=True))
    project.apply_edit(f"Redrew spine {spines} in frame {frames}", change)


def accept_segmentations(project: Project, spine: int, frames: Iterable[int]) -> None:
    """Fix the tracker's segmentations with their current measurements.

    Parameters
    ----------
    project : Project
        Modified in place.
    spine : int
        The spine number.
    frames : Iterable[int]
        Frames with no segmentation, or with a checked one, are skipped.
    """
    unchecked_segmentations = {
        frame: segmentation
        for frame, segmentation in get_segmentations(project, spine, frames).items()
        if not segmentation.is_checked
    }
    track = [project.state.segmentations.get((spine, frame)) for frame in range(len(project.series))]
    pooled_segmentations = freeze_pooled_measurements(track, project.series)
    change = Change()
    for frame, segmentation in unchecked_segmentations.items():
        change.segmentations[spine, frame] = accept_segmentation(pooled_segmentations.get(frame, segmentation))
    project.apply_edit(f"Accepted spine {spine} in {_format_frame_range(unchecked_segmentations)}", change)


def mark_frames(project: Project, spine: int, frames: Iterable[int], state: PresenceState) -> None:
    """Fix the presence state of a spine in some frames.

    Parameters
    ----------
    project : Project
        Modified in place.
    spine : int
        The spine number.
    frames : Iterable[int]
        The frame indices.
    state : PresenceState
        Present, absent or unobservable.

    Raises
    ------
    InputError
        If the spine does not exist, or would be present on another spine's head.
    """
    require_spines(project, spine)
    segmentations = {frame: get_segmentation_or_absent(project, spine, frame) for frame in frames}
    change = Change(
        segmentations={
            (spine, frame): segmentation.apply_user_state(state) for frame, segmentation in segmentations.items()
        }
    )
    check_distinct_heads(project, change)
    project.apply_edit(f"Marked spine {spine} {state} in {_format_frame_range(segmentations)}", change)


def set_exclusion(project: Project, spine: int, reason: str | None) -> None:
    """Exclude a spine from the measurements, or include it again.

    Parameters
    ----------
    project : Project
        Modified in place.
    spine : int
        The spine number.
    reason : str or None
        The text for the table. None includes the spine.

    Raises
    ------
    InputError
        If the spine does not exist, or `reason` is blank.
    """
    require_spines(project, spine)
    if reason is not None and not reason.strip():
        raise InputError("Give a reason for the exclusion. It goes in the table.")
    description = f"Excluded spine {spine}: {reason}" if reason else f"Included spine {spine}"
    project.apply_edit(description, Change(exclusions={spine: reason}))


def redraw_shafts(project: Project, frame: int, lines: Sequence[Array]) -> None:
    """Replace the detected centre lines with drawn ones. The dendrite tree is then built from those.

    Parameters
    ----------
    project : Project
        Modified in place.
    frame : int
        The frame in which they were drawn.
    lines : Sequence[Array]
        Each (n, 2): y and x in pixels. An empty sequence restores automatic detection in all frames.

    Raises
    ------
    InputError
        If a line is shorter than 1 µm.
    """
    lengths_um = (np.hypot(*np.diff(line, axis=0).T).sum() * project.series.grid.pixel_size for line in lines)
    if any(length_um < 1 for length_um in lengths_um):
        raise InputError("That line is under 1 µm long. Draw along the middle of the shaft, from one end to the other.")
    change = Change(drawn_shafts={drawn_frame: None for drawn_frame in project.state.drawn_shafts if not lines})
    if lines:
        change.drawn_shafts[frame] = tuple(np.array(line, float) for line in lines)
    if change:
        change |= Change(
            trees=dict.fromkeys(project.state.trees), added_shafts=dict.fromkeys(project.state.added_shafts)
        )
    for spine in project.spines if change else ():
        change |= build_retracking_change(project, spine)
    project.apply_edit(f"Drew the shaft in frame {frame}" if lines else "Restored the automatic shaft", change)


def set_reference(project: Project, spines: Sequence[int], reference: Seed | None) -> None:
    """Choose the shaft segment whose intensity normalizes the volumes of some spines.

    Parameters
    ----------
    project : Project
        Modified in place.
    spines : Sequence[int]
        The spine numbers.
    reference : Seed or None
        The centre of the segment. None restores the segment at each spine's attachment point.

    Raises
    ------
    InputError
        If a spine does not exist, or `reference` is on no shaft.
    """
    require_spines(project, *spines)
    change = Change()
    for spine in spines:
        if reference:
            check_reference(spine, reference, project.series_model)
        change |= Change(references={spine: reference}, pending={(spine, MEASURE_ONLY): True})
    project.apply_edit(f"Set the reference of spine {', '.join(map(str, spines))}", change)


def remeasure_spines(project: Project) -> None:
    """Schedule all spines for measurement with the current photometry. No mask, state or edit changes."""
    project.apply_edit(
        "Measured all spines again", Change(pending={(spine, MEASURE_ONLY): True for spine in project.spines})
    )


def _format_frame_range(frames: Iterable[int]) -> str:
    first_frame, last_frame = min(frames, default=0), max(frames, default=0)
    return f"frame {first_frame}" if first_frame == last_frame else f"frames {first_frame} to {last_frame}"
