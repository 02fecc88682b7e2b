"""The edits of guided scoring. All the answers to one step, and their consequences, are one undo step."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from spinetrace.core.image.segmentation import PresenceState, Seed, Segmentation
from spinetrace.core.tracking.job import ALL_FRAMES
from spinetrace.project import edits, turnover_edits
from spinetrace.project.aligned_days import AlignedDays
from spinetrace.project.change import Change
from spinetrace.project.change_builders import get_segmentation_or_absent
from spinetrace.project.marks import is_in_field
from spinetrace.project.project import Project
from spinetrace.project.state import GAINS_KEY, WHOLE_FIELD_KEY, ProjectState


class Observation(NamedTuple):
    """The state of a spine in one frame.

    Attributes
    ----------
    state : PresenceState
        Present, absent or unobservable.
    seed : Seed
        The frame, and the position of the head. If the spine is not present, where it was expected.
    is_placed : bool
        Whether the user gave the position, so that the spine must be segmented there.
    """

    state: PresenceState
    seed: Seed
    is_placed: bool = False


class SpineAnswer(NamedTuple):
    """The states of one spine on the day that is scored, and on the last day before it with a known state.

    Attributes
    ----------
    spine : int
        The spine number. One that the project does not have stands for a spine to add.
    previous : Observation or None
        None if no earlier day has the state present or absent.
    current : Observation
        On the day that is scored.
    head_spine : int or None
        Another spine that the tracker put on this spine's head. Its track from this day on goes to `spine`.
    is_split : bool
        Whether the two observations are of different spines, which makes a loss and a gain.
    """

    spine: int
    previous: Observation | None
    current: Observation
    head_spine: int | None = None
    is_split: bool = False


def apply_answers(
    project: Project, aligned: AlignedDays, frame: int, answers: Sequence[SpineAnswer], is_frame_complete: bool
) -> None:
    """Fix the states of spines on one day and the day before, and update the later days' unconfirmed states to match.

    A spine that is then present on no day is deleted. If an answer is refused, the project does not change.

    Parameters
    ----------
    project : Project
        Modified in place.
    aligned : AlignedDays
        Transfers positions between days.
    frame : int
        The day that is scored.
    answers : Sequence[SpineAnswer]
        At most one for each spine.
    is_frame_complete : bool
        Whether the user has also searched `frame` for missed spines. Once every frame is, gains are counted.

    Raises
    ------
    InputError
        If two spines would be on one head.
    """
    known_answers = [answer for answer in answers if answer.spine in project.state.seeds]
    added_answers = [answer for answer in answers if answer.spine not in project.state.seeds]
    with project.group_edits(f"Scored {len(answers)} spines in frame {frame}") as draft:
        for answer in known_answers:
            _fix_previous_observation(draft, answer.spine, answer.previous)
        _link_heads(draft, frame, known_answers)
        # Absent spines come first, because they may vacate a head.
        for answer in sorted(known_answers, key=lambda answer: answer.current.state == "present"):
            if answer.spine in draft.state.seeds:
                _apply_current_observation(draft, aligned, answer)
        empty_spines = [
            answer.spine
            for answer in known_answers
            if answer.spine in draft.state.seeds and _is_never_present(draft, answer.spine)
        ]
        edits.delete_spines(draft, empty_spines)
        for answer in added_answers:
            _add_spine(draft, aligned, answer)
        if is_frame_complete:
            change = Change(scored_frames={frame: True})
            if len({*draft.state.scored_frames, frame}) == len(draft.series):
                change.searches[GAINS_KEY] = True
            draft.apply_edit("", change)


def is_observable(aligned: AlignedDays, seed: Seed) -> bool:
    """Return whether `seed` is inside the imaged volume of a day that `aligned` has registered."""
    return aligned.is_aligned(seed.frame) and is_in_field(seed.position, aligned.series)


def select_whole_field(project: Project) -> None:
    """Record that every spine in the field of `project` is to be scored, with no dendritic segment."""
    project.apply_edit("Chose the whole field for scoring", Change(searches={WHOLE_FIELD_KEY: True}))


def has_only_first_day_marks(state: ProjectState) -> bool:
    """Return whether `state` has manual marks on the first day, and no later day is scored or tracked."""
    later_segmentations = [segmentation for (_, frame), segmentation in state.segmentations.items() if frame]
    return (
        bool(later_segmentations)
        and not state.scored_frames
        and all(segmentation.is_fixed and segmentation.state == "unobservable" for segmentation in later_segmentations)
    )


def carry_marks_forward(project: Project) -> None:
    """Schedule the first day's spines for tracking through the later days, whose states are discarded.

    Parameters
    ----------
    project : Project
        Modified in place. Gains are not counted until every day has been scored.
    """
    change = Change(searches={GAINS_KEY: False})
    change.segmentations = {cell: None for cell in project.state.segmentations if cell[1]}
    change.pending = {(spine, ALL_FRAMES): True for spine in project.state.seeds}
    project.apply_edit(f"Started tracking the {len(project.spines)} spines of the first day", change)


def _link_heads(project: Project, frame: int, answers: Sequence[SpineAnswer]) -> None:
    """Give each spine the track of its `head_spine`, from `frame` on."""
    spines_by_head = {spine: spine for spine in project.state.seeds}  # links exchange tracks between spines
    for answer in answers:
        if answer.head_spine is None or answer.previous is None or answer.spine not in project.state.seeds:
            continue
        other_spine = spines_by_head[answer.head_spine]
        if other_spine != answer.spine:
            turnover_edits.link_spines(project, (answer.spine, answer.previous.seed.frame), (other_spine, frame))
            exchange = {answer.spine: other_spine, other_spine: answer.spine}
            spines_by_head = {head: exchange.get(spine, spine) for head, spine in spines_by_head.items()}


def _apply_current_observation(project: Project, aligned: AlignedDays, answer: SpineAnswer) -> None:
    """Fix the state on the scored day. If that contradicts the tracker, the same error is undone on the next days."""
    spine = answer.spine
    observation = answer.current
    frame = observation.seed.frame
    tracked_state = get_segmentation_or_absent(project, spine, frame).state
    later_frames = range(frame + 1, len(project.series))
    if _fix_observation(project, spine, observation) and (
        event_frame := _find_event_frame(project, spine, observation.state, later_frames)
    ):
        _release_state(project, spine, event_frame)
    if answer.is_split:
        turnover_edits.unlink_spine(project, spine, frame)
        return
    if observation.state in (tracked_state, "unobservable"):
        return

    def has_same_error(later_frame: int) -> bool:
        segmentation = project.state.segmentations.get((spine, later_frame))
        return (
            segmentation is not None
            and not segmentation.is_fixed
            and segmentation.state in (tracked_state, "unobservable")
        )

    change = Change()
    for later_frame in takewhile(has_same_error, later_frames):
        segmentation = project.state.segmentations[spine, later_frame]
        if observation.state == "absent":
            change.segmentations[spine, later_frame] = segmentation.replace_state("absent")
        elif segmentation.state == "absent":
            # The tracker does not detect this spine, so each later day becomes a question.
            expected = _build_segmentation(aligned, observation.seed, later_frame, "unobservable")
            change.segmentations[spine, later_frame] = replace(expected, source="tracked", confidence=0.0)
    project.apply_edit("", change)


def _fix_observation(project: Project, spine: int, observation: Observation) -> bool:
    """Fix one state, and return whether it differs from the stored one."""
    frame = observation.seed.frame
    is_changed = observation.state != get_segmentation_or_absent(project, spine, frame).state
    if observation.state == "present" and observation.is_placed:
        turnover_edits.set_spine_position(project, spine, observation.seed)
    else:
        turnover_edits.set_spine_state(project, spine, frame, observation.state)
    return is_changed


def _fix_previous_observation(project: Project, spine: int, observation: Observation | None) -> None:
    """Fix the earlier day of an answer. An event that this makes with the day before it becomes a question."""
    if observation and _fix_observation(project, spine, observation):
        frame = observation.seed.frame
        earlier_frame = _find_event_frame(project, spine, observation.state, range(frame - 1, -1, -1))
        if earlier_frame is not None:
            _release_state(project, spine, frame if observation.state == "absent" else earlier_frame)


def _find_event_frame(project: Project, spine: int, state: PresenceState, frames: range) -> int | None:
    """Return the first of `frames` in which `spine` is present or absent, if that differs from `state`."""
    for frame in frames:
        other_state = get_segmentation_or_absent(project, spine, frame).state
        if other_state != "unobservable":
            return frame if other_state != state else None
    return None


def _release_state(project: Project, spine: int, frame: int) -> None:
    """Make a marked state unconfirmed, so that guided scoring shows it. A mark that has no outline yet stays fixed."""
    segmentation = get_segmentation_or_absent(project, spine, frame)
    if segmentation.source == "marked" and (segmentation.mask or segmentation.state == "absent"):
        project.apply_edit("", Change(segmentations={(spine, frame): replace(segmentation, source="tracked")}))


def _add_spine(project: Project, aligned: AlignedDays, answer: SpineAnswer) -> None:
    """Add a spine that is absent on the days before `answer`, and schedule its tracking through the later days."""
    observations = [observation for observation in (answer.previous, answer.current) if observation]
    present_seeds = [observation.seed for observation in observations if observation.state == "present"]
    if not present_seeds:
        return
    spine = project.get_next_spine_number()
    seed = present_seeds[-1]
    change = Change(seeds={spine: seed}, pending={(spine, ALL_FRAMES): True})
    for frame in range(answer.current.seed.frame + 1):
        change.segmentations[spine, frame] = _build_segmentation(aligned, seed, frame, "absent")
    project.apply_edit("", change)
    _fix_previous_observation(project, spine, answer.previous)
    _fix_observation(project, spine, answer.current)
    if answer.is_split:
        turnover_edits.unlink_spine(project, spine, seed.frame)


def _build_segmentation(aligned: AlignedDays, seed: Seed, frame: int, state: PresenceState) -> Segmentation:
    """Return a fixed `state` at the registered position of `seed` in `frame`, or unobservable outside the field."""
    seed = aligned.transfer_seed(seed, frame)
    segmentation = Segmentation.from_marked_position(seed.position)
    return segmentation.apply_user_state(state if is_observable(aligned, seed) else "unobservable")


def _is_never_present(project: Project, spine: int) -> bool:
    """Return whether `spine` is absent in some frame and present in none."""
    states = {get_segmentation_or_absent(project, spine, frame).state for frame in range(len(project.series))}
    return "absent" in states and "present" not in states
