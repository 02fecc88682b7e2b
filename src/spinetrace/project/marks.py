"""Imports the user's marks of every spine in every frame, as fixed presence states and positions."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, get_args

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from spinetrace.core.errors import InputError
from spinetrace.core.image.position import Position
from spinetrace.core.image.segmentation import PresenceState, Seed, Segmentation
from spinetrace.core.image.series import Series
from spinetrace.core.tracking.job import ALL_FRAMES
from spinetrace.project.aligned_days import AlignedDays
from spinetrace.project.change import Change
from spinetrace.project.change_builders import build_removal_change, build_stimulus_removal_change
from spinetrace.project.head_conflicts import SAME_HEAD_RADIUS_UM, is_same_head
from spinetrace.project.project import Project
from spinetrace.project.seeding import SEED_COLUMNS, select_columns
from spinetrace.project.state import GAINS_KEY
from spinetrace.project.validation import MAX_SPINE_COUNT, check_seed, format_numbers

MAX_CELL_COUNT = 1_000_000
"""The limit on the number of spines times the number of frames."""
SegmentationsByCell = Mapping[tuple[int, int], Segmentation]
MIN_UNSCORED_SPINES = 5  # a dendrite with this many spines does not lose all of them in one interval
logger = logging.getLogger("spinetrace")


class Mark(NamedTuple):
    """The user's score of one spine in one frame.

    Attributes
    ----------
    state : PresenceState
        Present, absent or unobservable.
    seed : Seed or None
        The position of the head. It may be None unless the spine is present.
    """

    state: PresenceState
    seed: Seed | None


def parse_mark_table(table: pd.DataFrame, series: Series) -> dict[int, dict[int, Mark]]:
    """Validate a table of marks, and drop each spine whose marks repeat those of another.

    Parameters
    ----------
    table : pd.DataFrame
        With the columns spine, frame, y, x and optionally z and state, in pixels and slices.
    series : Series
        The series that was marked.

    Returns
    -------
    dict[int, dict[int, Mark]]
        The marks by spine, then by frame.

    Raises
    ------
    InputError
        If the table is empty or too large, a row is invalid, or two spines have one head in only some frames.
    """
    table = select_columns(table, SEED_COLUMNS, ("z", "state"), "marks")
    if table.empty:
        raise InputError(
            "There are no marks in the table. Give a row for each spine in each frame in which it is present."
        )
    spine_count = table.spine.nunique()
    if spine_count > min(MAX_SPINE_COUNT, MAX_CELL_COUNT / len(series)):
        raise InputError(
            f"There are marks of {spine_count} spines in {len(series)} frames, over the limit of "
            f"{MAX_SPINE_COUNT} spines and {MAX_CELL_COUNT:,} spines times frames. Measure them in parts."
        )
    numeric_rows = table[[*SEED_COLUMNS, "z"]].apply(pd.to_numeric, errors="coerce").to_numpy(float).tolist()
    marks: dict[int, dict[int, Mark]] = {}
    for row_number, ((spine, frame, y, x, z), state_cell) in enumerate(zip(numeric_rows, table.state, strict=True), 1):
        state = parse_mark_state(state_cell, row_number)
        has_position = math.isfinite(y + x)
        if spine % 1 or frame % 1 or (state == "present" and not has_position):
            raise InputError(
                f"Mark {row_number} has an empty or wrong cell. Give numbers, and integers for spine and frame."
            )
        position = series.make_position(y, x, z if math.isfinite(z) else None)
        seed = Seed(int(frame), series.convert_from_source(int(frame), position))
        # The position of a spine that is not present may be outside the field of view.
        seed_to_check = seed if state == "present" else Seed(seed.frame, Position.from_yx(0, 0))
        check_seed(int(spine), seed_to_check, series, "mark")
        spine_marks = marks.setdefault(int(spine), {})
        if seed.frame in spine_marks:
            raise InputError(
                f"Spine {spine:.0f} has two marks in frame {seed.frame}. Keep one, or give the other a new number."
            )
        spine_marks[seed.frame] = Mark(state, seed if has_position else None)
    spines_without_position = [
        spine for spine, spine_marks in marks.items() if not any(mark.seed for mark in spine_marks.values())
    ]
    if spines_without_position:
        raise InputError(
            f"Spine {spines_without_position[0]} has no position in any frame. Give its y and x, or remove its rows."
        )
    return _remove_duplicates(marks, series)


def build_mark_segmentations(project: Project, marks: Mapping[int, Mapping[int, Mark]]) -> SegmentationsByCell:
    """Complete the marks to a fixed state for every spine and frame. Any thread may call it.

    A spine is absent in a frame with no mark. It is unobservable if that frame was not scored, or if its registered
    position is outside the field of view.

    Parameters
    ----------
    project : Project
        It is not modified.
    marks : Mapping[int, Mapping[int, Mark]]
        From `parse_mark_table`.

    Returns
    -------
    SegmentationsByCell
        By (spine, frame), with positions but no masks.

    Raises
    ------
    InputError
        If the objects are not spines.
    """
    if not project.object_kind.is_spine:
        raise InputError("Only spines are measured at marks. Give seeds or anchors for other objects.")
    heads = {
        (spine, frame): mark.seed
        for spine, spine_marks in marks.items()
        for frame, mark in spine_marks.items()
        if mark.seed and mark.state == "present"
    }
    aligned_days = AlignedDays(project.series_model, heads)
    unscored_cells = _find_unscored_cells(project, marks)
    segmentations = {}
    for spine, spine_marks in marks.items():
        marked_seeds = [mark.seed for mark in spine_marks.values() if mark.seed]
        for frame in range(len(project.series)):
            state, seed = spine_marks.get(frame, Mark("absent", None))
            if seed is None:
                nearest_seed = min(marked_seeds, key=lambda marked_seed: abs(marked_seed.frame - frame))
                seed = aligned_days.transfer_seed(nearest_seed, frame)
            is_observable = (spine, frame) not in unscored_cells and is_in_field(seed.position, project.series)
            if frame not in spine_marks and not is_observable:
                state = "unobservable"
            segmentations[spine, frame] = Segmentation.from_marked_position(seed.position).apply_user_state(state)
    return segmentations


def apply_marks(project: Project, segmentations: SegmentationsByCell) -> None:
    """Replace all spines with the marked ones, as one undo step, and schedule their segmentation.

    Parameters
    ----------
    project : Project
        Modified in place.
    segmentations : SegmentationsByCell
        From `build_mark_segmentations`.
    """
    change = Change(searches={GAINS_KEY: True}, scored_frames=dict.fromkeys(project.state.scored_frames))
    plane_shape = project.series.plane_shape
    marked_spines = {spine for spine, _ in segmentations}
    change |= build_stimulus_removal_change(project, sorted(set(project.spines) - marked_spines))
    for spine in project.spines:
        change |= build_removal_change(project, spine)
    for (spine, frame), segmentation in sorted(segmentations.items(), key=lambda item: item[1].state != "present"):
        change.segmentations[spine, frame] = segmentation
        if not change.seeds.get(spine):
            y, x = np.clip(segmentation.position.yx_px, 0, np.subtract(plane_shape, 1)).tolist()
            change |= Change(
                seeds={spine: Seed(frame, replace(segmentation.position, y_px=y, x_px=x))},
                pending={(spine, ALL_FRAMES): True},
            )
    project.apply_edit(f"Imported the marks of {len(marked_spines)} spines", change)


def _remove_duplicates(marks: dict[int, dict[int, Mark]], series: Series) -> dict[int, dict[int, Mark]]:
    """Drop each spine whose marks repeat another spine's. Raise InputError if two share a head in some frames only."""
    heads = [
        (spine, mark.seed)
        for spine, spine_marks in marks.items()
        for mark in spine_marks.values()
        if mark.state == "present" and mark.seed
    ]
    radius_px = SAME_HEAD_RADIUS_UM / series.grid.pixel_size
    # The frame is a coordinate, scaled so that marks in different frames are never paired.
    positions = np.reshape(
        [(2 * radius_px * head.frame, head.position.y_px, head.position.x_px) for _, head in heads], (-1, 3)
    )
    shared_frames = defaultdict[tuple[int, int], set[int]](set)
    for first_index, second_index in sorted(KDTree(positions).query_pairs(radius_px)):
        first_spine, first_head = heads[first_index]
        second_spine, second_head = heads[second_index]
        if is_same_head(first_head, second_head, series):
            shared_frames[first_spine, second_spine].add(first_head.frame)
    marks = dict(marks)
    for (first, second), frames in shared_frames.items():
        if first not in marks or second not in marks:
            continue
        for duplicate, original in ((second, first), (first, second)):
            if frames == {frame for frame, mark in marks[duplicate].items() if mark.state == "present"}:
                logger.warning(
                    "The marks of spine %d repeat those of spine %d, so they are left out.", duplicate, original
                )
                del marks[duplicate]
                break
        else:
            raise InputError(
                f"Spines {first} and {second} are marked on one head in frame {min(frames)}, but not in every frame. "
                "Give that head one number, and move or remove the other mark."
            )
    return marks


def _find_unscored_cells(project: Project, marks: Mapping[int, Mapping[int, Mark]]) -> set[tuple[int, int]]:
    """Return (spine, frame) for the frames that were not scored, in the whole field or on the spine's dendrite."""
    frames = set(range(len(project.series)))
    scored_frames = {
        spine: {frame for frame, mark in spine_marks.items() if mark.state != "unobservable"}
        for spine, spine_marks in marks.items()
    }
    first_marks = {
        spine: next(mark.seed for mark in spine_marks.values() if mark.seed) for spine, spine_marks in marks.items()
    }
    spines_by_dendrite = defaultdict[tuple[object, int], list[int]](list)
    for spine, attachment_point in project.series_model.find_attachment_points(first_marks).items():
        if attachment_point:
            spines_by_dendrite[attachment_point.template, attachment_point.tube_index].append(spine)
    cells = {(spine, frame) for frame in frames.difference(*scored_frames.values()) for spine in marks}
    for spines in spines_by_dendrite.values():
        scored_spine_counts = Counter(frame for spine in spines for frame in scored_frames[spine])
        if min(scored_spine_counts.values(), default=0) >= MIN_UNSCORED_SPINES:
            cells |= {(spine, frame) for frame in frames - scored_spine_counts.keys() for spine in spines}
    if unlisted_frames := {frame for spine, frame in cells if frame not in marks[spine]}:
        logger.warning(
            "A dendrite has no marks in frame %s, so its spines are unobservable there. If they are all gone, give "
            "one of them a row with the state absent.",
            format_numbers(unlisted_frames),
        )
    return cells


def is_in_field(position: Position, series: Series) -> bool:
    """Return whether `position` is inside the imaged volume."""
    sizes = series.shape[1:]
    return all(
        -0.5 <= index <= size - 0.5
        for index, size in zip((position.z_slices, position.y_px, position.x_px), sizes, strict=True)
    )


def parse_mark_state(state_cell: Any, row_number: int) -> PresenceState:
    """Return the state named by a cell of the column state. An empty cell means present."""
    text = "" if pd.isna(state_cell) else str(state_cell).strip().lower()
    states: tuple[PresenceState, ...] = get_args(PresenceState)
    for state in states:
        if state == (text or "present"):
            return state
    raise InputError(f"Mark {row_number} has the state {text[:30]!r}. Give {', '.join(states)}, or leave it empty.")
