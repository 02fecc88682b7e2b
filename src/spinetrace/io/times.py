"""Frame times from a table, from a sequence of values, or from an interval."""

import re
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from spinetrace.core.errors import InputError
from spinetrace.core.numerics.compiled import Array
from spinetrace.io.readers import units
from spinetrace.io.readers.table_cells import read_cells
from spinetrace.io.readers.time_components import DAY_SECONDS, TimeComponent, combine_components
from spinetrace.io.readers.timestamps import is_time_of_day, is_timestamp, parse_timestamps
from spinetrace.io.tables import parse_numbers

_DURATION = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+))\s*([a-zµ]*)\.?")
_TIMESTAMP_WORDS = {"date", "dates", "datetime", "timestamp", "time", "clock"}
_DAY_WORDS = {"div", "dpi", "pnd"}
_QUALIFIER_WORDS = {"time", "t", "elapsed", "total", "relative", "in", "from", "since", "after", "start", "frame"}
_UNRELATED_WORDS = {"birth", "born", "interval", "gap", "previous", "duration", "exposure", "dwell", "modified"}
_DAY_LABEL = re.compile(r"^\s*(?:day|d|div|pnd|p|week|wk|w)[ _]*(?=-?\d)", re.IGNORECASE)
_WEEKDAY = re.compile(r"\s*(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?\s*", re.IGNORECASE)
_FORMAT_HINT = "Write dates as 2024-01-31 14:05:00, or give numbers under seconds, minutes, hours or days."


@dataclass(frozen=True)
class FrameTimes:
    """Acquisition times of a series.

    Attributes
    ----------
    seconds : ndarray
        (frame_count,) time of each frame.
    start_time : datetime or None
        Date and time of the first frame, if the input has dates.
    """

    seconds: Array
    start_time: datetime | None = None


@dataclass(frozen=True)
class _Dates(FrameTimes):
    """Times from a column of dates. `is_date_only` means that none has a time of day."""

    is_date_only: bool = False


def read_times(path: Path) -> FrameTimes:
    """Read frame times from a table. All its day, date and time columns are combined.

    Parameters
    ----------
    path : Path
        A table with a column `frame` that counts from 0, and columns named with a unit or holding dates.

    Raises
    ------
    InputError
        If frames are missing, or the times are ambiguous.
    """
    cells = read_cells(path, [["frame"]]).rename(columns=str.lower)
    frames = parse_numbers(path, cells, ["frame"]).frame.to_numpy()
    if not np.array_equal(np.sort(frames), np.arange(len(frames))):
        raise InputError(
            f"The frames in {path.name} are not 0 to {len(frames) - 1}. Give one row for each, counting from 0."
        )
    cells = cells.iloc[np.argsort(frames)]
    components: list[TimeComponent] = []
    date_columns: dict[str, _Dates] = {}
    times_of_day: list[TimeComponent] = []
    unparsed_columns: dict[str, pd.Series[str]] = {}
    for header, column in _select_time_columns(path, cells).items():
        unit = _get_header_unit(header)
        if column.map(is_time_of_day).all():
            times_of_day.append(_parse_time_of_day(header, column, path.name))
        elif column.map(is_timestamp).any():
            date_columns[header] = _parse_dates(column, path.name)
        elif unit and not column.str.fullmatch(_WEEKDAY).all():
            components.append(_parse_numeric_column(path, header, column, unit))
        elif None not in (durations := [_parse_duration(cell, 0) for cell in column]):
            components.append(TimeComponent(header, np.array(durations), 1))
        else:
            unparsed_columns[header] = column
    has_days = bool(date_columns) or any(component.unit >= DAY_SECONDS for component in components)
    for header, column in unparsed_columns.items():
        if column.str.fullmatch(r"\d\d?:\d\d").all() and has_days:  # beside a day, 10:30 is not 10 min 30 s
            times_of_day.append(_parse_time_of_day(header, column + ":00", path.name))
        elif column.str.fullmatch(_WEEKDAY).all() and has_days:
            continue
        elif not _is_optional(header, components):
            raise InputError(
                f"The times in {path.name} are unclear, as {column.iloc[0][:30]!r} for {header} in line "
                f"{column.index[0]}. {_FORMAT_HINT}"
            )
    return _combine_columns(components, date_columns, times_of_day, path.name)


def convert_times(values: Any) -> FrameTimes:
    """Convert a sequence of values to frame times.

    Parameters
    ----------
    values : Any
        Seconds, durations or dates, one per frame. Each may be text, as in "2 min" or "2024-03-01".
    """
    elements: list[Any] = pd.Index(np.ravel(values)).tolist()
    if all(isinstance(element, Real) for element in elements):
        return FrameTimes(np.array(elements, float))
    if all(isinstance(element, timedelta) for element in elements):
        return FrameTimes(pd.TimedeltaIndex(elements).total_seconds().to_numpy())
    texts = pd.Series(
        [element.isoformat() if isinstance(element, date | time) else str(element).strip() for element in elements]
    )
    durations = [_parse_duration(text, 1) for text in texts]
    if None not in durations:
        return FrameTimes(np.array(durations, float))
    if texts.map(is_time_of_day).all():
        return FrameTimes(_parse_dates(texts, "times", "frame").seconds)
    return _parse_dates(texts, "times", "frame")


def make_even_times(interval: float | str | timedelta, frame_count: int) -> Array:
    """Return evenly spaced times in seconds, starting at 0.

    Parameters
    ----------
    interval : float or str or timedelta
        Seconds, or text with a unit: 30, "0,5 s", "2 min", "4 d".
    frame_count : int
        Length of the result.

    Raises
    ------
    InputError
        If `interval` is not a positive duration.
    """
    seconds = interval.total_seconds() if isinstance(interval, timedelta) else _parse_duration(str(interval), 1)
    if seconds is None or seconds <= 0:
        raise InputError(f"The frame interval cannot be {interval!r}. Give a time, as in 30 s, 2 min or 4 d.")
    return np.arange(frame_count) * seconds


def _parse_duration(text: str, default_unit: float) -> float | None:
    """Return seconds. With `default_unit` 0, a number without a unit gives None."""
    match = _DURATION.fullmatch(text.strip().lower().replace(",", ".").replace("−", "-"))
    unit = match and (units.get_time_unit(match[2]) if match[2] else default_unit)
    return float(match[1]) * unit if match and unit else None


def _split_words(header: str) -> set[str]:
    return set(re.findall(r"[a-zµ]+", header))


def _get_header_unit(header: str) -> float | None:
    """Return seconds per unit. Any header may name days or weeks; `delay (s)` and the like are not frame times."""
    words = _split_words(header)
    if {"time", "of", "day"} <= words:
        return None
    if words & _DAY_WORDS:
        return DAY_SECONDS
    for word in sorted(words, key=lambda word: (-len(word), word)):
        unit = units.get_time_unit(word)
        if not unit or words == {word[0]}:
            continue
        if words - {word} <= _QUALIFIER_WORDS or (unit >= DAY_SECONDS and len(word) > 1):
            return unit
    return None


def _select_time_columns(path: Path, cells: pd.DataFrame) -> dict[str, pd.Series[str]]:
    """Return the stripped cells of each column that may hold frame times, by header."""
    columns = {}
    for header, column in cells.items():
        header = str(header)
        words = _split_words(header)
        texts = column.str.strip()
        is_named = words & _TIMESTAMP_WORDS or _get_header_unit(header)
        is_dated = texts.map(is_timestamp).all() and not texts.map(is_time_of_day).any()
        if words & _UNRELATED_WORDS or not "".join(texts) or not (is_named or is_dated):
            continue
        if header in columns:
            raise InputError(f"{path.name} has two columns named {header}. Remove one.")
        columns[header] = texts
    if not columns:
        raise InputError(
            f"{path.name} has no column seconds/minutes/hours/days/date/time. Name the column of times with its unit."
        )
    return columns


def _is_optional(header: str, components: list[TimeComponent]) -> bool:
    """Return whether an unparsed column, such as `time point`, may be ignored. A day or date column never is."""
    words = _split_words(header)
    return not (_get_header_unit(header) or words & {"date", "dates", "datetime"}) and (
        bool(components) or not words <= _TIMESTAMP_WORDS
    )


def _parse_numeric_column(path: Path, header: str, column: pd.Series[str], unit: float) -> TimeComponent:
    """Parse durations, or plain numbers of `unit` seconds. A label such as "day 3" counts as its number."""
    durations = [_parse_duration(cell, 0) for cell in column]
    if None not in durations:
        return TimeComponent(header, np.array(durations), unit)
    numbers = column.str.replace(_DAY_LABEL, "", regex=True) if unit >= DAY_SECONDS else column
    return TimeComponent(
        header, parse_numbers(path, numbers.to_frame(header), [header])[header].to_numpy() * unit, unit
    )


def _parse_time_of_day(header: str, column: pd.Series[str], source_name: str) -> TimeComponent:
    """Parse clock times to seconds since midnight."""
    timestamps, _ = parse_timestamps(column, source_name)
    seconds = [(timestamp - timestamp.normalize()).total_seconds() for timestamp in timestamps]
    return TimeComponent(header, np.array(seconds), 1, is_time_of_day=True)


def _parse_dates(column: pd.Series[str], source_name: str, index_name: str = "line") -> _Dates:
    """Parse timestamps to seconds since the first."""
    timestamps, is_date_certain = parse_timestamps(column, source_name, index_name)
    seconds = np.array([(timestamp - timestamps[0]).total_seconds() for timestamp in timestamps])
    start_time = timestamps[0].to_pydatetime(warn=False) if is_date_certain else None
    return _Dates(seconds, start_time, all(timestamp == timestamp.normalize() for timestamp in timestamps))


def _combine_columns(
    components: list[TimeComponent],
    date_columns: dict[str, _Dates],
    times_of_day: list[TimeComponent],
    source_name: str,
) -> FrameTimes:
    """Merge the parsed columns into one time per frame, dropping the redundant ones."""
    # A constant date beside a varying one is that of another event, such as the surgery.
    varying_columns = {header: times for header, times in date_columns.items() if np.ptp(times.seconds)}
    date_columns = varying_columns or {
        header: times for header, times in date_columns.items() if _split_words(header) <= _TIMESTAMP_WORDS
    }
    start_time = None
    for header, times in date_columns.items():
        components = [*components, TimeComponent(header, times.seconds, DAY_SECONDS if times.is_date_only else 1)]
        if not times.is_date_only:
            start_time, times_of_day = times.start_time, []
        elif times.start_time and not start_time:
            start_time = times.start_time + timedelta(seconds=times_of_day[0].seconds[0] if times_of_day else 0)
    if len(times_of_day) > 1:
        raise InputError(
            f"{source_name} has times of day in {times_of_day[0].name} and {times_of_day[1].name}. Keep one."
        )
    if times_of_day and any(component.unit < DAY_SECONDS and component.seconds.max() > 0 for component in components):
        days = [component for component in components if component.unit >= DAY_SECONDS]
        elapsed = combine_components(components, source_name)
        # An elapsed time that spans the days is complete. One that restarts each day needs the time of day.
        if not days or any(elapsed is component.seconds for component in components):
            times_of_day = []
        else:
            components = days
    if not components and not times_of_day:
        raise InputError(f"{source_name} has no column of frame times. {_FORMAT_HINT}")
    seconds = combine_components([*components, *times_of_day], source_name)
    if date_columns or times_of_day:
        seconds = seconds - seconds[0]
    return FrameTimes(seconds, start_time)
