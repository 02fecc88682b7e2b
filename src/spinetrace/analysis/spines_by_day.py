"""The table of spines by day: the state and the position of each spine on each day, and its fate."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from spinetrace.analysis.counting import LOW_PROTRUSION_REASON, select_counted_rows
from spinetrace.analysis.results import Result
from spinetrace.analysis.turnover import build_events_table
from spinetrace.core.errors import InputError
from spinetrace.core.image.grid import GRID_PITCH_UM
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.tracking.job import MEASURE_ONLY
from spinetrace.project.aligned_days import AlignedDays
from spinetrace.project.project import Project

MAX_DAY_COUNT = 200


def can_compare_days(source: Project | Result) -> bool:
    """Return whether the frames can be compared as days.

    Parameters
    ----------
    source : Project or Result
        It must hold spines, in at most `MAX_DAY_COUNT` frames.
    """
    return source.object_kind.is_spine and len(source.series) <= MAX_DAY_COUNT


def has_multiple_sessions(source: Project | Result) -> bool:
    """Return whether the frames span several imaging sessions and can be compared as days.

    Parameters
    ----------
    source : Project or Result
        Supplies the series and the object kind.
    """
    return bool(source.series.session_starts) and can_compare_days(source)


def align_days(source: Project | Result) -> AlignedDays:
    """Return the mapping of every frame to a common template.

    Parameters
    ----------
    source : Project or Result
        Its present spines refine the registration, unless tracking is still in progress.

    Raises
    ------
    InputError
        If `can_compare_days` is false.
    """
    if not can_compare_days(source) or source.series_model is None:
        raise InputError(f"Days are compared for spines, in series of up to {MAX_DAY_COUNT} frames.")
    present_segmentations = {
        key: segmentation for key, segmentation in source.state.segmentations.items() if segmentation.state == "present"
    }
    is_tracking = any(frame != MEASURE_ONLY for _, frame in source.state.pending)
    return AlignedDays(source.series_model, {} if is_tracking else present_segmentations)


@dataclass(frozen=True, eq=False)
class SpinesByDay:
    """The state and the registered position of every spine in every frame.

    Attributes
    ----------
    result : Result
        The snapshot that the table describes.
    measurements : DataFrame
        Its measurements table.
    spines : list of int
        The spine numbers, in the order of the rows below.
    states : ndarray of str, (spines, frames)
        An empty string where a spine is not tracked.
    is_fixed : ndarray of bool, (spines, frames)
        Whether the user has set or accepted the state.
    positions_grid : ndarray, (spines, frames, 3)
        (z, y, x) in the template: z in slices, y and x in grid pixels. If a spine is not present, this is where it was
        searched for. NaN where it is not tracked.
    fates : list of str
        See `TimeAxis.classify_fate`. Empty for a spine that is never present.
    uncounted_reasons : list of str
        Why each spine is not counted. Empty if it is counted.
    """

    result: Result
    measurements: pd.DataFrame
    spines: list[int]
    states: Array
    is_fixed: Array
    positions_grid: Array
    fates: list[str]
    uncounted_reasons: list[str]

    @classmethod
    def from_result(cls, result: Result, aligned: AlignedDays, previous_table: SpinesByDay | None = None) -> Self:
        """Build the table of a result.

        Parameters
        ----------
        result : Result
            Supplies the segmentations and the measurements.
        aligned : AlignedDays
            Maps the positions to the template.
        previous_table : SpinesByDay, optional
            An earlier table of the same series. Only the spines that have changed since are measured again.
        """
        state = result.state
        frame_count = len(result.series)
        table = previous_table._update_measurements(result) if previous_table else result.measurements
        spines = sorted(state.seeds)
        positions_grid = np.full((len(spines), frame_count, 3), np.nan)
        for frame in range(frame_count):
            segmentations = state.get_frame_segmentations(frame)
            rows = [
                row for row, spine in enumerate(spines) if spine in segmentations or state.seeds[spine].frame == frame
            ]
            heads = [segmentations.get(spines[row]) or state.seeds[spines[row]] for row in rows]
            positions_grid[rows, frame] = aligned.map_to_template(frame, heads)
        states = table.state.astype(object).fillna("").to_numpy().reshape(-1, frame_count)
        is_fixed = table.edited.notna().to_numpy().reshape(-1, frame_count)
        uncounted = table.get("uncounted", table.excluded).astype(object).fillna("")[::frame_count].tolist()
        reasons = [
            "excluded" if spine in state.exclusions else reason for spine, reason in zip(spines, uncounted, strict=True)
        ]
        fates = [result.time_axis.classify_fate(spine_states) or "" for spine_states in states]
        return cls(result, table, spines, states, is_fixed, positions_grid, fates, reasons)

    @property
    def positions_um(self) -> Array:
        """`positions_grid` in µm."""
        return np.asarray(self.positions_grid * [self.result.series.z_step, GRID_PITCH_UM, GRID_PITCH_UM])

    def get_column(self, name: str) -> Array:
        """Return a column of `measurements` as (spines, frames).

        Parameters
        ----------
        name : str
            The column's header.
        """
        return np.asarray(self.measurements[name]).reshape(self.states.shape)

    def table(self) -> pd.DataFrame:
        """Return a row for each spine, with its position, its state in each frame, and its fate."""
        position_columns = {
            "dendrite": pd.array(self.get_column("dendrite")[:, 0], "Int64"),
            "position": self.get_column("position")[:, 0],
        }
        state_columns = {f"frame {frame}": frame_states for frame, frame_states in enumerate(self.states.T)}
        return pd.DataFrame(
            {"spine": self.spines}
            | position_columns
            | state_columns
            | {"fate": self.fates, "uncounted": self.uncounted_reasons}
        )

    def format_summary(self, *, include_events: bool = True) -> str:
        """Return one line with the number of counted spines and the length of the dendritic segments.

        Parameters
        ----------
        include_events : bool
            Whether to add the numbers of gains and losses.
        """
        result = self.result
        text = f"Counted: {self.uncounted_reasons.count('')}"
        if result.stretches:
            length_um = sum(segment.length for segment in result.stretches.values())
            low_protrusion_count = self.uncounted_reasons.count(LOW_PROTRUSION_REASON)
            text += f", on {length_um:.1f} µm. "
            text += f"Left out, under {result.settings.min_protrusion:g} µm: {low_protrusion_count}"
        if include_events:
            events = build_events_table(select_counted_rows(self.measurements)).event.tolist()
            if result.state.gains_sought:
                text += f". Gains: {events.count('gain')}"
            text += f". Losses: {events.count('loss')}"
        return f"{text}."

    def _update_measurements(self, result: Result) -> pd.DataFrame:
        """Return the measurements of `result`, reusing this table's rows for the spines that have not changed."""
        old_state = self.result.state
        new_state = result.state
        old_inputs = self.result.settings, old_state.stretches, self.result.tree
        if old_inputs != (result.settings, new_state.stretches, result.tree):
            return result.measurements
        changed_spines = {
            *(spine for spine, _ in new_state.seeds.items() ^ old_state.seeds.items()),
            *(spine for (spine, _), _ in new_state.segmentations.items() ^ old_state.segmentations.items()),
            *(spine for spine, _ in new_state.exclusions.items() ^ old_state.exclusions.items()),
            *(spine for (spine, _), _ in new_state.classes.items() ^ old_state.classes.items()),
        }
        table = self.measurements[~self.measurements.spine.isin(changed_spines)]
        if spines := changed_spines & new_state.seeds.keys():
            remeasured_rows = result.select_spines(spines).measurements
            table = pd.concat([table, remeasured_rows]) if len(table) else remeasured_rows
        return result.assign_neighbour_distances(table.sort_values(["spine", "frame"], ignore_index=True))
