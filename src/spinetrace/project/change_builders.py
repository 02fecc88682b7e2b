"""Builds the changes and segmentations from which edits are composed. No function modifies a project."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from spinetrace.core.errors import InputError
from spinetrace.core.image.segmentation import Seed, Segmentation, SliceExtent
from spinetrace.core.image.series import Series
from spinetrace.core.tracking.job import ALL_FRAMES
from spinetrace.project.change import Change
from spinetrace.project.project import Project
from spinetrace.project.state import EXPERIMENT_KEY, GAINS_KEY, Cell

_MIN_RETAINED_FRACTION = 0.8  # of its area: a neighbour that retains this much was overpainted by accident


def build_retracking_change(project: Project, spine: int) -> Change:
    """Return the change that schedules `spine` in all frames, or an empty one if tracking has not begun."""
    project_state = project.state
    return (
        Change(pending={(spine, ALL_FRAMES): True})
        if project_state.segmentations or project_state.pending
        else Change()
    )


def build_anchor_change(spine: int, frame: int, segmentation: Segmentation) -> Change:
    """Return the change that stores an anchor and schedules tracking from it."""
    return Change(segmentations={(spine, frame): segmentation}, pending={(spine, frame): True})


def estimate_drawn_extent(project: Project, old_segmentation: Segmentation | None, z: int) -> SliceExtent | None:
    """Return the slices of a mask drawn in slice `z`: the old extent if it adjoins `z`, or else those within 1 µm."""
    series = project.series
    if not series.is_stack:
        return None
    if (
        old_segmentation
        and old_segmentation.mask
        and old_segmentation.depth
        and old_segmentation.depth.first_slice - 1 <= z <= old_segmentation.depth.last_slice + 1
    ):
        return merge_extents(old_segmentation.depth, SliceExtent(z, z, z))
    return compute_depth_range(z, series)


def compute_depth_range(z: int, series: Series) -> SliceExtent:
    """Return the extent of a mask that was drawn in the single slice `z`: the slices of `series` within 1 µm."""
    radius_slices = int(1 / series.z_step)
    return SliceExtent(z, max(z - radius_slices, 0), min(z + radius_slices, series.slice_count - 1))


def merge_extents(primary: SliceExtent | None, secondary: SliceExtent | None) -> SliceExtent | None:
    """Return the range of slices that contains both extents, with the head of `primary`. None if either is None."""
    if primary is None or secondary is None:
        return None
    first_slice = min(primary.first_slice, secondary.first_slice)
    last_slice = max(primary.last_slice, secondary.last_slice)
    return SliceExtent(primary.head_z_slices, first_slice, last_slice)


def build_overpainting_change(
    spine: int, frame: int, old_segmentation: Segmentation, new_segmentation: Segmentation
) -> Change:
    """Return the change for a spine that lost pixels to a mask drawn for its neighbour."""
    assert old_segmentation.mask
    if new_segmentation.mask is None:
        return Change(segmentations={(spine, frame): new_segmentation.apply_user_state("absent")})
    if old_segmentation.is_anchor or (
        old_segmentation.state == "present"
        and new_segmentation.mask.values.sum() < _MIN_RETAINED_FRACTION * old_segmentation.mask.values.sum()
    ):
        return build_anchor_change(
            spine, frame, Segmentation.from_drawn_mask(new_segmentation.mask, new_segmentation.depth)
        )
    # Track it again: it probably covers those pixels in adjacent frames too, where it would block the correction.
    return Change(segmentations={(spine, frame): new_segmentation}, pending={(spine, frame): True})


def accept_segmentation(segmentation: Segmentation) -> Segmentation:
    """Return `segmentation` as accepted, unless it is already checked or is a mark without a mask."""
    is_unchanged = segmentation.is_checked or (segmentation.is_mark and segmentation.mask is None)
    return segmentation if is_unchanged else replace(segmentation, source="accepted", confidence=1.0)


def build_addition_change(project: Project, seeds: Mapping[int, Seed]) -> Change:
    """Build the change that adds spines.

    Parameters
    ----------
    project : Project
        It is not modified.
    seeds : Mapping[int, Seed]
        By spine number. A proposed seed, or one after the first frame, implies that gains were searched for.

    Returns
    -------
    Change
        The seeds, with their pending tracking if tracking has begun.
    """
    change = Change()
    for spine, seed in seeds.items():
        change |= Change(seeds={spine: seed}) | build_retracking_change(project, spine)
    if any(seed.is_proposed or seed.frame for seed in seeds.values()):
        change.searches[GAINS_KEY] = True
    return change


def build_removal_change(project: Project, spine: int) -> Change:
    """Build the change that deletes a spine.

    Parameters
    ----------
    project : Project
        It is not modified.
    spine : int
        The spine number.

    Returns
    -------
    Change
        The deletion of all its entries, except in the experiment: see `build_stimulus_removal_change`.
    """
    frames = range(len(project.series))
    change = Change(seeds={spine: None}, exclusions={spine: None}, references={spine: None})
    change |= Change(
        segmentations={(spine, frame): None for frame in frames if (spine, frame) in project.state.segmentations}
    )
    change.pending = {cell: None for cell in project.state.pending if cell[0] == spine}
    change.classes = {cell: None for cell in project.state.classes if cell[0] == spine}
    return change


def build_stimulus_removal_change(
    project: Project, spines: Sequence[int], replacement_spines: Sequence[int] = ()
) -> Change:
    """Build the change that removes spines from the stimulated ones, so that a reused number is not stimulated.

    Parameters
    ----------
    project : Project
        It is not modified.
    spines : Sequence[int]
        The spines that are deleted.
    replacement_spines : Sequence[int]
        Spines that become stimulated if any of `spines` was.

    Returns
    -------
    Change
        Empty if none of `spines` is stimulated.
    """
    experiment = project.state.experiment
    if experiment is None or set(experiment.stimulated).isdisjoint(spines):
        return Change()
    stimulated = tuple(sorted({*experiment.stimulated, *replacement_spines} - set(spines)))
    return Change(experiments={EXPERIMENT_KEY: replace(experiment, stimulated=stimulated)})


def swap_annotations(project: Project, first_spine: int, second_spine: int, frames: Sequence[int]) -> Change:
    """Build the change that exchanges the user's classes and the pending work of two spines.

    Parameters
    ----------
    project : Project
        It is not modified.
    first_spine, second_spine : int
        The spine numbers.
    frames : Sequence[int]
        The frames whose segmentations are exchanged.

    Returns
    -------
    Change
        It has no segmentations: the caller adds those.
    """
    return Change(
        classes=_swap_entries(project.state.classes, first_spine, second_spine, frames),
        pending=_swap_entries(project.state.pending, first_spine, second_spine, frames),
    )


def _swap_entries[Value](
    table: Mapping[Cell, Value], first_spine: int, second_spine: int, frames: Sequence[int]
) -> dict[Cell, Value | None]:
    """Return the entries that exchange the values of two spines in `table`, in each of `frames`."""
    entries: dict[Cell, Value | None] = {}
    for frame in frames:
        if (first_spine, frame) in table or (second_spine, frame) in table:
            entries[second_spine, frame] = table.get((first_spine, frame))
            entries[first_spine, frame] = table.get((second_spine, frame))
    return entries


def relocate_seed(project: Project, spine: int, change: Change) -> Change:
    """Build the change that keeps a seed on its spine, so that the next tracking job does not revert an edit.

    Parameters
    ----------
    project : Project
        It is not modified.
    spine : int
        The spine number.
    change : Change
        The edit, which is not yet applied.

    Returns
    -------
    Change
        The seed. If `change` affects its frame, it moves to the nearest frame in which the spine is present.
    """
    seed = project.state.seeds[spine]
    segmentations = project.state.segmentations
    if (spine, seed.frame) in change.segmentations:
        for frame in sorted(range(len(project.series)), key=lambda frame: abs(frame - seed.frame)):
            segmentation = change.segmentations.get((spine, frame), segmentations.get((spine, frame)))
            if segmentation and segmentation.state == "present":
                seed = Seed(frame, segmentation.position)
                break
    # Writing even an unchanged seed invalidates any running job for the spine.
    return Change(seeds={spine: seed})


def get_segmentation_or_absent(project: Project, spine: int, frame: int) -> Segmentation:
    """Return the segmentation of `spine` in `frame`, or if there is none an absent one at its seed."""
    seed = project.state.seeds[spine]
    return project.state.segmentations.get((spine, frame)) or Segmentation(
        None, "absent", seed.position.y_px, seed.position.x_px, 0.0
    )


def require_spines(project: Project, *spines: int) -> None:
    """Check that spine numbers exist and are distinct.

    Parameters
    ----------
    project : Project
        The project to search.
    *spines : int
        The spine numbers.

    Raises
    ------
    InputError
        If a number is unknown or repeated.
    """
    if unknown_spines := [spine for spine in spines if spine not in project.state.seeds]:
        raise InputError(f"There is no spine {unknown_spines[0]}.")
    if len(set(spines)) < len(spines):
        raise InputError("Choose two different spines.")


def get_segmentations(project: Project, spine: int, frames: Iterable[int]) -> dict[int, Segmentation]:
    """Return the segmentations of `spine` in those of `frames` that have one, by frame."""
    return {
        frame: segmentation for frame in frames if (segmentation := project.state.segmentations.get((spine, frame)))
    }
