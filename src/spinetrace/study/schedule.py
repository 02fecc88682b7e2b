"""Maps the frames of many series to shared time points: the time from the stimulus, or the day."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from spinetrace.analysis.sessions import get_session_days, get_session_starts
from spinetrace.core.numerics.compiled import Array

_MAX_MATCH_DISTANCE_MINUTES = 12 * 60  # between a frame and its time point
_CLOCK_TOLERANCE = 1.02  # acquisition times jitter, so a frame may be slightly beyond a time point's radius


def compute_shared_times(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Assign each frame of each series to a time point. Only series with the same time unit share time points.

    Parameters
    ----------
    tables : mapping of str to DataFrame
        The rows' concatenated tables, with a column `series`. "measurements" is required, and "change" is used.

    Returns
    -------
    DataFrame
        Indexed by series and frame, with these columns:

        time
            The time point, in `time_unit`.
        time_unit
            "day", "min", "frame", "min from stimulus" or "frames from stimulus".
        count_time
            The time point at which spines are counted: with `has_sessions`, that of the session's first frame.
        has_sessions
            Whether the series has several imaging sessions.
    """
    frames = tables["measurements"].reindex(columns=["series", "frame", "seconds"]).drop_duplicates(["series", "frame"])
    changes = tables.get("change", pd.DataFrame(columns=["series", "frame", "time"]))
    stimulus_times = changes.groupby(["series", "frame"]).time.first().rename("from_stimulus")
    frames = frames.set_index(["series", "frame"]).sort_index().join(stimulus_times).astype(float)
    table = pd.concat(_compute_series_times(series_frames) for _, series_frames in frames.groupby("series"))
    for time_unit, rows in table.groupby("time_unit"):
        if time_unit != "day":
            table.loc[rows.index, "time"] = _match_time_points(rows.time).round(3)
    session_times = table.groupby(["series", "session_start"]).time.transform("first")
    has_sessions = table.groupby("series").session_start.transform("max") > 0
    count_times = session_times.where(has_sessions, table.time)
    return table.drop(columns="session_start").assign(count_time=count_times, has_sessions=has_sessions)


def _compute_series_times(frames: pd.DataFrame) -> pd.DataFrame:
    """Return time, time_unit and session_start for the frames of one series."""
    is_timed = frames.seconds.notna().all()
    minutes = (frames.seconds - frames.seconds.iloc[0]).to_numpy() / 60
    if frames.from_stimulus.notna().all():
        times = frames.from_stimulus.to_numpy()
        time_unit = "min from stimulus" if is_timed else "frames from stimulus"
    elif not is_timed:
        times = frames.index.get_level_values("frame").to_numpy(float)
        time_unit = "frame"
    elif (days := get_session_days(minutes)) is not None:
        times = days
        time_unit = "day"
    else:
        times = minutes
        time_unit = "min"
    session_start = get_session_starts(minutes) if is_timed else 0
    return pd.DataFrame({"time": times, "time_unit": time_unit, "session_start": session_start}, index=frames.index)


def _match_time_points(times: pd.Series) -> pd.Series:
    """Return the time point of each frame.

    The most sparsely sampled series defines the first time points. Each frame of the other series takes the nearest
    existing time point, or else adds one. A time point's radius is half the interval to its nearest neighbour.
    """
    schedules = sorted((schedule for _, schedule in times.groupby("series")), key=_rank_schedule)
    time_points = np.empty(0)
    radii = np.empty(0)
    matched = []
    for schedule in schedules:
        frame_times = schedule.to_numpy()
        nearest_points = _find_nearest_points(frame_times, time_points, radii)
        is_new = np.isnan(nearest_points)
        intervals = np.diff(frame_times, prepend=-np.inf, append=np.inf)
        frame_radii = np.minimum(np.minimum(intervals[:-1], intervals[1:]) / 2, _MAX_MATCH_DISTANCE_MINUTES)
        time_points = np.append(time_points, frame_times[is_new])
        radii = np.append(radii, frame_radii[is_new])
        order = np.argsort(time_points)
        time_points = time_points[order]
        radii = radii[order]
        matched.append(pd.Series(np.where(is_new, frame_times, nearest_points), schedule.index))
    return pd.concat(matched)


def _rank_schedule(times: pd.Series) -> tuple[float, int]:
    """Return a sort key: the longest median interval first, and among nearly equal intervals the most frames."""
    median_interval = np.nan_to_num(times.diff().median(), nan=1e-9)
    return -round(np.log2(median_interval), 1), -len(times)


def _find_nearest_points(times: Array, time_points: Array, radii: Array) -> Array:
    """Return the nearest of the sorted `time_points` whose radius covers each time, or NaN.

    A frame before the stimulus never matches a time point after it, nor the reverse.
    """
    time_points = np.r_[-np.inf, time_points, np.inf]
    radii = np.r_[0, radii, 0]
    neighbours = np.searchsorted(time_points, times) + np.array([[-1], [0]])
    distances = np.abs(time_points[neighbours] - times)
    is_too_far = distances > _CLOCK_TOLERANCE * radii[neighbours]
    crosses_stimulus = (time_points[neighbours] < 0) != (times < 0)
    distances[is_too_far | crosses_stimulus] = np.inf
    nearest = np.take_along_axis(neighbours, distances.argmin(0)[None], 0)[0]
    return np.where(np.isfinite(distances.min(0)), time_points[nearest], np.nan)
