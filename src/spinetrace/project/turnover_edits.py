"""Edits of spine presence and identity across imaging sessions. Each is one undo step, and applies immediately."""

from collections.abc import Iterable, Mapping

from spinetrace.core.errors import InputError
from spinetrace.core.image.segmentation import PresenceState, Seed, Segmentation
from spinetrace.core.measure.spine_classes import parse_class_name
from spinetrace.core.tracking.job import ALL_FRAMES
from spinetrace.project import edits
from spinetrace.project.change import Change
from spinetrace.project.change_builders import (
    build_removal_change,
    build_stimulus_removal_change,
    get_segmentation_or_absent,
    relocate_seed,
    require_spines,
    swap_annotations,
)
from spinetrace.project.head_conflicts import check_distinct_heads, is_same_head
from spinetrace.project.project import Project
from spinetrace.project.state import Cell
from spinetrace.project.validation import check_position, check_seed

_SAME_SITE_RADIUS_UM = 0.5  # a click this close to where a spine was predicted, but not detected, is that spine


def set_spine_state(project: Project, spine: int, frame: int, state: PresenceState) -> None:
    """Fix the presence state of a spine in one frame.

    Parameters
    ----------
    project : Project
        Modified in place.
    spine, frame : int
        The spine number and the frame index.
    state : PresenceState
        If it equals the tracker's state, that is confirmed.

    Raises
    ------
    InputError
        If the spine or the frame does not exist, or the spine would be on another spine's head.
    """
    _set_states(project, spine, {frame: state}, f"Marked spine {spine} {state} in frame {frame}")


def mark_spine_new(project: Project, spine: int, frame: int) -> None:
    """Mark a gain: absent before `frame`, and present from it to the next frame in which it is already present.

    Parameters
    ----------
    project : Project
        Modified in place. Unobservable frames other than `frame` do not change.
    spine, frame : int
        The spine number, and the first frame in which it is present.

    Raises
    ------
    InputError
        If `frame` is 0, or the spine or the frame does not exist.
    """
    _check_frames(project, [frame])
    if frame == 0:
        raise InputError("A spine cannot be new on the first day, as nothing is known of the day before.")
    first_present_frame = min(
        (present_frame for present_frame in _get_present_frames(project, spine) if present_frame >= frame),
        default=frame,
    )
    states = _build_transition_states(project, spine, range(frame), range(frame, first_present_frame))
    _set_states(project, spine, states | {frame: "present"}, f"Marked spine {spine} new in frame {frame}")


def mark_spine_lost(project: Project, spine: int, frame: int) -> None:
    """Mark a loss: absent from `frame` on, and present since the last earlier frame in which it is present.

    Parameters
    ----------
    project : Project
        Modified in place. Unobservable frames other than `frame` do not change.
    spine, frame : int
        The spine number, and the first frame in which it is absent.

    Raises
    ------
    InputError
        If the spine is present in no earlier frame, or the spine or the frame does not exist.
    """
    _check_frames(project, [frame])
    earlier_frames = [present_frame for present_frame in _get_present_frames(project, spine) if present_frame < frame]
    if not earlier_frames:
        raise InputError(
            f"Spine {spine} is not present before frame {frame}, so it cannot be lost there. "
            "If it is no spine, remove it."
        )
    states = _build_transition_states(
        project, spine, range(frame, len(project.series)), range(earlier_frames[-1], frame)
    )
    _set_states(project, spine, states | {frame: "absent"}, f"Marked spine {spine} lost in frame {frame}")


def set_spine_position(project: Project, spine: int, seed: Seed) -> None:
    """Mark a spine as present at a position, and schedule its segmentation there.

    Parameters
    ----------
    project : Project
        Modified in place.
    spine : int
        The spine number.
    seed : Seed
        The frame and the position of its head.

    Raises
    ------
    InputError
        If the spine does not exist, or `seed` is outside the series or on another spine's head.
    """
    require_spines(project, spine)
    check_seed(spine, seed, project.series)
    _apply_segmentations(
        project,
        f"Placed spine {spine} in frame {seed.frame}",
        {(spine, seed.frame): Segmentation.from_marked_position(seed.position)},
    )


def add_missed_spine(project: Project, seed: Seed) -> int:
    """Add a spine that was not detected, and schedule its tracking in the other frames.

    If an existing spine was predicted at `seed` but is not present there, that spine is marked present instead. A new
    spine would duplicate it in its other frames.

    Parameters
    ----------
    project : Project
        Modified in place.
    seed : Seed
        The frame and the position of its head.

    Returns
    -------
    int
        The number of the new or existing spine.

    Raises
    ------
    InputError
        If `seed` is outside the series or on another spine's head.
    """
    spine = project.get_next_spine_number()
    check_seed(spine, seed, project.series)
    if other_spine := edits.find_spine_at(project, seed):
        raise InputError(f"That is spine {other_spine} already.")
    candidates = sorted(
        project.state.get_frame_segmentations(seed.frame).items(),
        key=lambda item: item[1].position.get_lateral_distance_px(seed.position),
    )
    for existing_spine, segmentation in candidates:
        is_same_site = is_same_head(segmentation, seed, project.series, _SAME_SITE_RADIUS_UM)
        if is_same_site and segmentation.state != "present" and not segmentation.is_fixed:
            set_spine_position(project, existing_spine, seed)
            return existing_spine
    change = Change(seeds={spine: seed}, pending={(spine, ALL_FRAMES): True})
    change.segmentations[spine, seed.frame] = Segmentation.from_marked_position(seed.position)
    project.apply_edit(f"Added spine {spine} in frame {seed.frame}", change)
    return spine


def dismiss_candidate(project: Project, seed: Seed) -> None:
    """Record that a detection below the threshold is not a spine.

    Parameters
    ----------
    project : Project
        Modified in place.
    seed : Seed
        The frame and the position of the candidate.

    Raises
    ------
    InputError
        If `seed` is outside the series.
    """
    check_position("The position to dismiss", "the possible spine", seed, project.series)
    project.apply_edit(
        f"Dismissed a possible spine in frame {seed.frame}",
        Change(rejected_seeds={(seed.frame, seed.position.y_px, seed.position.x_px): seed}),
    )


def link_spines(project: Project, first_cell: Cell, second_cell: Cell) -> int:
    """Join two spines into one. If both are present in any one frame, they exchange their later frames instead.

    Parameters
    ----------
    project : Project
        Modified in place.
    first_cell, second_cell : Cell
        Each a spine and a frame in which it is present, in either order.

    Returns
    -------
    int
        The number of the linked spine: that of the cell with the earlier frame.

    Raises
    ------
    InputError
        If the cells have the same spine or frame, or a spine is not present in its frame.
    """
    (earlier_spine, earlier_frame), (later_spine, later_frame) = sorted(
        (first_cell, second_cell), key=lambda cell: cell[1]
    )
    require_spines(project, earlier_spine, later_spine)
    if earlier_frame == later_frame:
        raise InputError("Both spines are on the same day. Link a spine with one on another day.")
    earlier_spine_frames = _get_present_frames(project, earlier_spine)
    later_spine_frames = _get_present_frames(project, later_spine)
    for spine, frame, present_frames in (
        (earlier_spine, earlier_frame, earlier_spine_frames),
        (later_spine, later_frame, later_spine_frames),
    ):
        if frame not in present_frames:
            raise InputError(f"Spine {spine} is not present in frame {frame}. Link two spines that are present.")
    is_exchange = bool(set(earlier_spine_frames) & set(later_spine_frames))
    if is_exchange:
        last_unmoved_frame = max(frame for frame in earlier_spine_frames if frame < later_frame)
        moved_frames = list(range(last_unmoved_frame + 1, len(project.series)))
    else:
        moved_frames = [
            frame
            for frame in range(len(project.series))
            if frame in later_spine_frames or (frame > later_frame and frame not in earlier_spine_frames)
        ]
    segmentations: dict[Cell, Segmentation] = {}
    for frame in moved_frames:
        segmentations[earlier_spine, frame] = get_segmentation_or_absent(project, later_spine, frame)
        if is_exchange:
            segmentations[later_spine, frame] = get_segmentation_or_absent(project, earlier_spine, frame)
    for frame in range(earlier_frame, later_frame + 1):
        segmentation = segmentations.get((earlier_spine, frame)) or get_segmentation_or_absent(
            project, earlier_spine, frame
        )
        if frame in (earlier_frame, later_frame):
            segmentations[earlier_spine, frame] = _confirm_state(segmentation, "present")
        elif segmentation.state == "absent" and not segmentation.is_fixed:
            # Otherwise the linked spine would count as a loss and a gain.
            segmentations[earlier_spine, frame] = segmentation.apply_user_state("unobservable")
    change = swap_annotations(project, later_spine, earlier_spine, moved_frames)
    if not is_exchange:
        change.classes = {cell: class_name for cell, class_name in change.classes.items() if cell[0] == earlier_spine}
        change.pending = {cell: frames for cell, frames in change.pending.items() if cell[0] == earlier_spine}
        change |= build_removal_change(project, later_spine)
        change |= build_stimulus_removal_change(project, [later_spine], replacement_spines=[earlier_spine])
    _apply_segmentations(
        project,
        f"Linked spine {earlier_spine} in frame {earlier_frame} with spine {later_spine} in frame {later_frame}",
        segmentations,
        change,
    )
    return earlier_spine


def unlink_spine(project: Project, spine: int, start_frame: int) -> int:
    """Move the later frames of a spine to a new spine, which makes a loss and a gain.

    Parameters
    ----------
    project : Project
        Modified in place.
    spine : int
        The spine number.
    start_frame : int
        The first frame of the new spine.

    Returns
    -------
    int
        The new spine's number.

    Raises
    ------
    InputError
        If the spine is not present both in `start_frame` and in an earlier frame.
    """
    present_frames = _get_present_frames(project, spine)
    if start_frame not in present_frames or start_frame == present_frames[0]:
        raise InputError(
            f"Spine {spine} cannot be unlinked in frame {start_frame}. "
            "Choose a frame in which it is present, after its first."
        )
    new_spine = project.get_next_spine_number()
    segmentations: dict[Cell, Segmentation] = {}
    boundary_frames = start_frame, present_frames[present_frames.index(start_frame) - 1]
    for frame in range(len(project.series)):
        present_spine, absent_spine = (new_spine, spine) if frame >= start_frame else (spine, new_spine)
        segmentation = get_segmentation_or_absent(project, spine, frame)
        segmentations[present_spine, frame] = (
            _confirm_state(segmentation, "present") if frame in boundary_frames else segmentation
        )
        segmentations[absent_spine, frame] = (
            segmentation
            if segmentation.state == "unobservable" and not segmentation.mask
            else segmentation.apply_user_state("absent")
        )
    change = swap_annotations(project, spine, new_spine, range(start_frame, len(project.series)))
    _apply_segmentations(
        project, f"Unlinked spine {new_spine} from spine {spine} in frame {start_frame}", segmentations, change
    )
    return new_spine


def set_spine_class(project: Project, spine: int, frames: Iterable[int], class_name: str | None) -> None:
    """Override the morphological class of a spine.

    Parameters
    ----------
    project : Project
        Modified in place.
    spine : int
        The spine number.
    frames : Iterable[int]
        The frame indices.
    class_name : str or None
        None restores the automatic classification.

    Raises
    ------
    InputError
        If the spine, a frame or the class does not exist.
    """
    require_spines(project, spine)
    frames = list(frames)
    _check_frames(project, frames)
    class_name = parse_class_name(class_name) if class_name else None
    project.apply_edit(
        f"Classified spine {spine} as {class_name or 'it looks'}",
        Change(classes={(spine, frame): class_name for frame in frames}),
    )


def confirm_states(project: Project, spine: int, frames: Iterable[int]) -> None:
    """Fix the tracker's presence states of a spine.

    Parameters
    ----------
    project : Project
        Modified in place.
    spine : int
        The spine number.
    frames : Iterable[int]
        Frames with no segmentation, or with a fixed one, are skipped.

    Raises
    ------
    InputError
        If the spine or a frame does not exist.
    """
    require_spines(project, spine)
    frames = list(frames)
    _check_frames(project, frames)
    segmentations = project.state.segmentations
    states = {
        frame: segmentation.state
        for frame in frames
        if (segmentation := segmentations.get((spine, frame))) and not segmentation.is_fixed
    }
    _set_states(project, spine, states, f"Confirmed spine {spine} in frame {', '.join(map(str, states))}")


def _check_frames(project: Project, frames: Iterable[int]) -> None:
    """Raise InputError if any of `frames` is outside the series."""
    if invalid_frames := [frame for frame in frames if not 0 <= frame < len(project.series)]:
        raise InputError(f"There is no frame {invalid_frames[0]}. The frames are 0 to {len(project.series) - 1}.")


def _get_present_frames(project: Project, spine: int) -> list[int]:
    """Return the frames in which `spine` is present, in ascending order."""
    require_spines(project, spine)
    track = (project.state.segmentations.get((spine, frame)) for frame in range(len(project.series)))
    return [frame for frame, segmentation in enumerate(track) if segmentation and segmentation.state == "present"]


def _build_transition_states(
    project: Project, spine: int, absent_frames: range, present_frames: range
) -> dict[int, PresenceState]:
    """Return the states around a gain or a loss, by frame. Unobservable frames are omitted."""
    states: dict[int, PresenceState] = {
        frame: "absent" if frame in absent_frames else "present" for frame in (*absent_frames, *present_frames)
    }
    return {
        frame: state
        for frame, state in states.items()
        if get_segmentation_or_absent(project, spine, frame).state != "unobservable"
    }


def _confirm_state(segmentation: Segmentation, state: PresenceState) -> Segmentation:
    """Return `segmentation` with the fixed state `state`."""
    return (
        segmentation if segmentation.is_fixed and segmentation.state == state else segmentation.apply_user_state(state)
    )


def _set_states(project: Project, spine: int, states: Mapping[int, PresenceState], description: str) -> None:
    """Fix the states of `spine`, by frame, as one undo step."""
    require_spines(project, spine)
    _check_frames(project, states)
    segmentations = {
        (spine, frame): _confirm_state(get_segmentation_or_absent(project, spine, frame), state)
        for frame, state in states.items()
    }
    _apply_segmentations(project, description, segmentations)


def _apply_segmentations(
    project: Project, description: str, segmentations: Mapping[Cell, Segmentation], extra_change: Change | None = None
) -> None:
    """Apply one undo step. Schedule the marks for segmentation, and keep each seed where its spine is present."""
    change = Change()
    if extra_change:
        change |= extra_change
    for cell, segmentation in segmentations.items():
        change.segmentations[cell] = segmentation
        if segmentation.is_mark and segmentation.mask is None:
            change.pending[cell] = True
    check_distinct_heads(project, change)
    for spine in {spine for spine, _ in segmentations}:
        seed = project.state.seeds.get(spine)
        if seed is None:
            change.seeds[spine] = next(
                Seed(frame, segmentation.position)
                for (cell_spine, frame), segmentation in segmentations.items()
                if cell_spine == spine and segmentation.state == "present"
            )
        elif _is_unmoved(project.state.segmentations.get((spine, seed.frame)), segmentations.get((spine, seed.frame))):
            change.seeds[spine] = seed
        else:
            change |= relocate_seed(project, spine, change)
    project.apply_edit(description, change)


def _is_unmoved(previous: Segmentation | None, edited: Segmentation | None) -> bool:
    """Return whether `edited` is present at the lateral position of `previous`."""
    if previous is None or edited is None:
        return False
    return (edited.state, edited.y_px, edited.x_px) == ("present", previous.y_px, previous.x_px)
