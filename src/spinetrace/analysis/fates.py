"""Classifies each spine as stable, new, lost or transient, and estimates the survival of each cohort."""

from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from spinetrace.analysis.sessions import MINUTES_PER_DAY, get_session_days
from spinetrace.analysis.survival import estimate_survival
from spinetrace.core.image.series import Series
from spinetrace.core.numerics.compiled import Array

COHORTS = ("new", "transient", "persistent")
_PERSISTENT_FRAMES = 2  # if the times are unknown: 8 days, at the customary 4 days between sessions


class PresenceInterval(NamedTuple):
    """A maximal run of frames in which a spine is not observed to be absent.

    Attributes
    ----------
    first_frame, last_frame : int
        The first and the last frame in which the spine is present.
    is_gained : bool
        Whether it was observed to be absent before `first_frame`.
    loss_frame : int or None
        The next frame in which it is absent. None if the interval is right-censored.
    """

    first_frame: int
    last_frame: int
    is_gained: bool
    loss_frame: int | None


@dataclass(frozen=True, eq=False)
class TimeAxis:
    """The time axis on which the ages and fates of spines are defined.

    Attributes
    ----------
    frame_times : ndarray, (frames,)
        The time of each frame, in `time_unit`.
    time_unit : {"days", "frame"}
        "frame" if the acquisition times are unknown.
    min_persistent_age : float
        The age from which a spine is persistent, in `time_unit`.
    """

    frame_times: Array
    time_unit: str
    min_persistent_age: float

    @classmethod
    def from_series(cls, series: Series, persistent_days: float) -> Self:
        """Create the time axis of a series, in whole days if each session has its own day.

        Parameters
        ----------
        series : Series
            Supplies the frame times.
        persistent_days : float
            The minimum age of a persistent spine. It is ignored if the times are unknown.
        """
        if series.times is None:
            return cls(series.frame_times, "frame", _PERSISTENT_FRAMES)
        days = get_session_days(series.frame_times)
        return cls(series.frame_times / MINUTES_PER_DAY if days is None else days, "days", persistent_days)

    def format_frame_title(self, frame: int) -> str:
        """Return a title such as "Day 4" or "Frame 2". Frames of the same day also get their index."""
        times = self.frame_times.round(2)
        title = f"{self.time_unit.rstrip('s').capitalize()} {times[frame]:g}"
        return f"{title}, frame {frame}" if np.count_nonzero(times == times[frame]) > 1 else title

    def compute_age(self, interval: PresenceInterval, frame: int) -> float:
        """Return the time since a spine was first observed, in `time_unit`.

        Parameters
        ----------
        interval : PresenceInterval
            Its first frame has age 0.
        frame : int
            The frame at which to take the age.
        """
        return round(float(self.frame_times[frame] - self.frame_times[interval.first_frame]), 6)

    def list_cohorts(self, interval: PresenceInterval) -> list[str]:
        """Return the names in `COHORTS` that apply to a presence interval.

        Parameters
        ----------
        interval : PresenceInterval
            It is new if it was gained, persistent if it reached `min_persistent_age`, and transient if it was gained
            and lost before that age.
        """
        is_persistent = self.compute_age(interval, interval.last_frame) >= self.min_persistent_age
        is_transient = interval.is_gained and interval.loss_frame is not None and not is_persistent
        return list(compress(COHORTS, (interval.is_gained, is_transient, is_persistent)))

    def classify_fate(self, states: Array) -> str | None:
        """Classify a spine by its last presence interval, unless any of its intervals is transient.

        Parameters
        ----------
        states : ndarray of str, (frames,)
            The spine's state in each frame.

        Returns
        -------
        {"transient", "lost", "new", "stable"} or None
            None if the spine is never present.
        """
        intervals = find_presence_intervals(states)
        if not intervals:
            return None
        if any("transient" in self.list_cohorts(interval) for interval in intervals):
            return "transient"
        if intervals[-1].loss_frame is not None:
            return "lost"
        return "new" if intervals[-1].is_gained else "stable"


def find_presence_intervals(states: Array) -> list[PresenceInterval]:
    """Return a spine's presence intervals in temporal order. A spine that reappears has several.

    Parameters
    ----------
    states : ndarray of str, (frames,)
        The spine's state in each frame. Only "absent" ends an interval.
    """
    observed_frames = np.flatnonzero((states == "present") | (states == "absent"))
    transitions = np.flatnonzero(np.diff(np.r_[0, states[observed_frames] == "present", 0]))
    starts, stops = transitions.reshape(-1, 2).T.tolist()
    frames: list[Any] = [*observed_frames.tolist(), None]
    return [
        PresenceInterval(frames[start], frames[stop - 1], start > 0, frames[stop])
        for start, stop in zip(starts, stops, strict=True)
    ]


def pivot_states(measurements: pd.DataFrame) -> pd.DataFrame:
    """Return the `state` column of `measurements` with a row for each spine and a column for each frame."""
    return measurements.pivot(index="spine", columns="frame", values="state").astype(object)


def build_fates_table(measurements: pd.DataFrame, time_axis: TimeAxis) -> pd.DataFrame:
    """Return each spine's position, fate, and first and last frame of presence.

    Parameters
    ----------
    measurements : DataFrame
        The measurements table, including the spines that are not counted.
    time_axis : TimeAxis
        Defines the fates.
    """
    columns = [name for name in ("spine", "dendrite", "position", "excluded", "uncounted") if name in measurements]
    table = measurements.drop_duplicates("spine")[columns].astype({"dendrite": "Int64"}).reset_index(drop=True)
    table.insert(3, "fate", pd.Series(map(time_axis.classify_fate, pivot_states(measurements).to_numpy()), dtype="str"))
    frames = measurements[measurements.state == "present"].groupby("spine").frame
    table.insert(4, "first_frame", table.spine.map(frames.min()).astype("Int64"))
    table.insert(5, "last_frame", table.spine.map(frames.max()).astype("Int64"))
    return table


def build_cohort_survival_table(measurements: pd.DataFrame, time_axis: TimeAxis) -> pd.DataFrame:
    """Estimate the survival of each dendrite and cohort, against the age of the spines.

    Parameters
    ----------
    measurements : DataFrame
        The counted rows of the measurements table.
    time_axis : TimeAxis
        Defines the ages and the cohorts.

    Returns
    -------
    DataFrame
        The columns are dendrite, cohort, the age (named `time_axis.time_unit`), at_risk, lost and survival.
    """
    rows = []
    for dendrite, table in measurements.groupby("dendrite", dropna=False):
        intervals = [
            interval for states in pivot_states(table).to_numpy() for interval in find_presence_intervals(states)
        ]
        for cohort in COHORTS:
            if cohort_intervals := [interval for interval in intervals if cohort in time_axis.list_cohorts(interval)]:
                rows += [(dendrite, cohort, *row) for row in _compute_cohort_curve(cohort_intervals, time_axis)]
    table = pd.DataFrame(rows, columns=["dendrite", "cohort", time_axis.time_unit, "at_risk", "lost", "survival"])
    return table.astype({"dendrite": "Int64", time_axis.time_unit: float if time_axis.time_unit == "days" else int})


def _compute_cohort_curve(
    cohort_intervals: list[PresenceInterval], time_axis: TimeAxis
) -> list[tuple[float, int, int, float]]:
    """Return (age, at_risk, lost, survival) for each age at which the survival is determined."""
    last_ages = np.array([time_axis.compute_age(interval, interval.last_frame) for interval in cohort_intervals])
    final_ages = np.array(
        [
            time_axis.compute_age(interval, interval.last_frame if interval.loss_frame is None else interval.loss_frame)
            for interval in cohort_intervals
        ]
    )
    is_lost = np.array([interval.loss_frame is not None for interval in cohort_intervals])
    ages = np.unique([*last_ages, *final_ages, *time_axis.frame_times.round(6)])
    ages = ages[ages <= final_ages.max()]
    first_absent = np.where(is_lost, np.searchsorted(ages, final_ages), len(ages))
    last_present = np.minimum(np.searchsorted(ages, last_ages), first_absent - 1)  # a loss within one session
    survival = estimate_survival(last_present, first_absent, len(ages))
    return [
        (age, int((final_ages >= age).sum()), int((first_absent == index).sum()), round(float(survival[index]), 4))
        for index, age in enumerate(ages.tolist())
        if np.isfinite(survival[index])
    ]
