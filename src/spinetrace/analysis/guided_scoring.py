"""Chooses the next step of guided scoring. It depends only on the project's state, so it follows undo and reopening.

Each day has its questions first, a few at a time, and then a step that shows the spines that clearly stayed beside the
image of the whole segment. A spine is open on a day until its states on that day and the one before are both fixed.
"""

import math
from collections.abc import Mapping
from itertools import product
from typing import NamedTuple

import numpy as np

from spinetrace.analysis.counting import select_counted_rows
from spinetrace.analysis.scoring_step import (
    SITE_RADIUS_UM,
    Progress,
    Question,
    ScoringStep,
    StepKind,
    get_reference_seed,
    measure_distance_um,
)
from spinetrace.analysis.spines_by_day import SpinesByDay
from spinetrace.analysis.turnover import build_events_table
from spinetrace.core.detection.point_set_registration import AXIS_WEIGHTS
from spinetrace.core.image.grid import GRID_PITCH_UM
from spinetrace.core.image.segmentation import PresenceState, Seed, Segmentation
from spinetrace.project.aligned_days import AlignedDays
from spinetrace.project.head_conflicts import is_same_head
from spinetrace.project.scoring_edits import Observation, SpineAnswer, has_only_first_day_marks, is_observable
from spinetrace.project.state import WHOLE_FIELD_KEY


class Parameters(NamedTuple):
    """The size of a step, and the limits of a sure link and of a suggested event."""

    max_question_count: int = 9  # in one step: at 1366 × 768, each crop then has about 25 screen pixels per µm
    max_thumbnail_count: int = 32  # in one step: each crop then has about 14 screen pixels per µm
    max_sure_shift_um: float = 0.9  # of a head between two registered days: three times its usual standard deviation
    min_event_probability: float = 0.25  # on real stacks, about nine in ten events below this were not marked


PARAMETERS = Parameters()


def build_next_step(table: SpinesByDay, aligned: AlignedDays) -> ScoringStep:
    """Return the first step that is left.

    Parameters
    ----------
    table : SpinesByDay
        The project's current states, with no tracking pending.
    aligned : AlignedDays
        Maps each frame to the common template.

    Returns
    -------
    ScoringStep
        Its kind is "done" only if every counted event is checked, and every day was searched for missed spines.
    """
    state = table.result.state
    frame_count = len(table.result.series)
    open_spines = list_open_spines(table, aligned)
    frames = [frame for frame in range(frame_count) if open_spines[frame] or frame not in state.scored_frames]
    question_count = sum(bool(question) for spines in open_spines for question in spines.values())
    is_confirmed = (table.is_fixed & (table.states == "present")).any(1)
    uncounted_reasons = {
        spine: reason for spine, reason in zip(table.spines, table.uncounted_reasons, strict=True) if reason
    }
    confirmed_spines = set(np.compress(is_confirmed, table.spines).tolist()) - state.exclusions.keys()
    progress = Progress(len(frames), question_count, tuple(sorted(confirmed_spines & uncounted_reasons.keys())))
    if not (state.stretches or state.searches.get(WHOLE_FIELD_KEY)):
        return ScoringStep("segment", 0, progress, aligned)
    if has_only_first_day_marks(state):
        return ScoringStep("carry", 0, progress, aligned)
    if not frames:
        return ScoringStep("done", frame_count - 1, progress, aligned)
    frame = frames[0]
    questions = [item for item in open_spines[frame].items() if item[1]]
    kind: StepKind = "questions" if questions else "day"
    items = questions or list(open_spines[frame].items())
    step_count = math.ceil(
        len(items) / (PARAMETERS.max_question_count if questions else PARAMETERS.max_thumbnail_count)
    )
    shown_items = items[: math.ceil(len(items) / max(step_count, 1))]  # the day's steps have equal sizes
    return ScoringStep(
        kind,
        frame,
        progress,
        aligned,
        _suggest_answers(table, aligned, frame, _find_previous_frames(table)[frame]),
        dict(shown_items),
        uncounted_reasons,
        is_frame_complete=kind == "day" and step_count <= 1,
    )


def list_open_spines(table: SpinesByDay, aligned: AlignedDays) -> list[dict[int, Question]]:
    """Return, for each frame, the counted spines that the user has not confirmed.

    Parameters
    ----------
    table, aligned
        See `build_next_step`.

    Returns
    -------
    list[dict[int, Question]]
        The question by spine, in order along the dendrites. It is empty for a spine that clearly stayed.
    """
    return [
        _find_open_spines(table, aligned, frame, previous_frames)
        for frame, previous_frames in enumerate(_find_previous_frames(table))
    ]


def _find_previous_frames(table: SpinesByDay) -> list[list[int]]:
    """Return, by frame and then by row, the last earlier frame in which the spine is present or absent, or -1."""
    is_observed = (table.states == "present") | (table.states == "absent")
    last_frames = np.maximum.accumulate(np.where(is_observed, np.arange(is_observed.shape[1]), -1), axis=1)
    return [[-1] * len(table.spines), *last_frames.T.tolist()[:-1]]


def _find_open_spines(
    table: SpinesByDay, aligned: AlignedDays, frame: int, previous_frames: list[int]
) -> dict[int, Question]:
    """Return one frame's entry of `list_open_spines`."""
    scale_um = np.multiply([aligned.series.z_step, GRID_PITCH_UM, GRID_PITCH_UM], AXIS_WEIGHTS)
    questions: dict[int, Question] = {}
    for row in np.lexsort((table.get_column("position")[:, 0], table.get_column("dendrite")[:, 0])).tolist():
        spine = table.spines[row]
        state = table.states[row, frame]
        since = previous_frames[row]
        if table.uncounted_reasons[row] or not state:
            continue
        if state == "unobservable":
            position = table.result.state.segmentations[spine, frame].position
            if not table.is_fixed[row, frame] and is_observable(aligned, Seed(frame, position)):
                questions[spine] = "unobservable"
        elif table.is_fixed[row, frame] and (since < 0 or table.is_fixed[row, since]):
            continue
        elif since >= 0 and table.states[row, since] != state:
            questions[spine] = "gain" if state == "present" else "loss"
        elif state == "present":
            shift_grid = table.positions_grid[row, frame] - table.positions_grid[row, since if since >= 0 else frame]
            shift_um = np.linalg.norm(shift_grid * scale_um)
            questions[spine] = "link" if shift_um > PARAMETERS.max_sure_shift_um else ""
    return questions


def _suggest_answers(
    table: SpinesByDay, aligned: AlignedDays, frame: int, previous_frames: list[int]
) -> list[SpineAnswer]:
    """Return the tracker's answer for each spine. Where a change is undecided or improbable, none is suggested."""
    segmentations = table.result.state.segmentations
    answers: dict[int, SpineAnswer] = {}
    for spine, since in zip(table.spines, previous_frames, strict=True):
        if segmentation := segmentations.get((spine, frame)):
            previous = _make_observation(segmentations[spine, since], since) if since >= 0 else None
            answers[spine] = SpineAnswer(spine, previous, _make_observation(segmentation, frame))
    improbable_spines = _find_improbable_events(table, aligned, frame, answers)
    heads = [answer.current.seed for answer in answers.values() if answer.current.state == "present"]
    for spine, answer in answers.items():
        segmentation = segmentations[spine, frame]
        is_undecided = segmentation.state == "unobservable" or spine in improbable_spines
        if segmentation.is_fixed or not is_undecided or not is_observable(aligned, answer.current.seed):
            continue
        state = answer.previous.state if answer.previous else _suggest_first_state(segmentation.presence_probability)
        if state == "present" and any(is_same_head(head, segmentation, aligned.series) for head in heads):
            state = "absent"
        if state == "present":
            heads.append(answer.current.seed)
        is_placed = segmentation.state != "present"
        answers[spine] = answer._replace(current=Observation(state, answer.current.seed, is_placed))
    return list(answers.values())


def _find_improbable_events(
    table: SpinesByDay, aligned: AlignedDays, frame: int, answers: Mapping[int, SpineAnswer]
) -> set[int]:
    """Return the spines with an improbable event in `frame`. A gain beside a loss is kept, as one key links the two."""
    events = build_events_table(select_counted_rows(table.measurements))
    events = events[events.frame == frame]
    spines = set(events.spine[events.probability < PARAMETERS.min_event_probability])
    for gained_spine, lost_spine in product(events.spine[events.event == "gain"], events.spine[events.event == "loss"]):
        seeds = (get_reference_seed(answers[spine]) for spine in (gained_spine, lost_spine))
        if {gained_spine, lost_spine} & spines and measure_distance_um(aligned, *seeds) < SITE_RADIUS_UM:
            spines -= {gained_spine, lost_spine}
    return spines


def _make_observation(segmentation: Segmentation, frame: int) -> Observation:
    return Observation(segmentation.state, Seed(frame, segmentation.position))


def _suggest_first_state(presence_probability: float) -> PresenceState:
    """Return the more probable state, or unobservable if there is no evidence, which is NaN."""
    if math.isnan(presence_probability):
        return "unobservable"
    return "present" if presence_probability >= 0.5 else "absent"
