"""Parses dates and times of day as users type them."""

import re
import warnings

import pandas as pd

from spinetrace.core.errors import InputError

_YEAR_LAST = r"^(\d\d?)[./-](\d\d?)[./-](\d{4}|\d\d)\b"
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)? ?(?:[ap]m)?| ?[ap]m)", re.IGNORECASE)
_MONTH = r"(?<![a-z])(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DATE = re.compile(
    rf"{_YEAR_LAST}|^\d{{4}}[./-]\d\d?[./-]\d|^(?:19|20)\d\d[01]\d[0-3]\dT|^(?=.*{_MONTH})(?=.*\d{{4}})"
    rf"|^\d\d?[- ]{_MONTH}[- ]\d\d\b",
    re.IGNORECASE,
)
_DAY_FIRST = r"\2/\1/\3"
_MONTH_FIRST = r"\1/\2/\3"
_YEAR_FIRST = r"\2/\3/\1"  # possible if the year has two digits


def is_time_of_day(text: str) -> bool:
    """Return whether `text` is an unambiguous time without a date. 10:30 could be minutes and seconds."""
    return bool(_TIME_OF_DAY.fullmatch(text))


def is_timestamp(text: str) -> bool:
    """Return whether `text` has the form of a date or of a time of day."""
    return is_time_of_day(text) or bool(_DATE.search(text))


def parse_timestamps(
    texts: pd.Series[str], source_name: str, index_name: str = "line"
) -> tuple[list[pd.Timestamp], bool]:
    """Parse `texts` with one order of day, month and year. A value without a time zone is in UTC.

    Parameters
    ----------
    texts : pandas.Series of str
        Dates with optional times, or only times of day.
    source_name, index_name : str
        For error messages: where the values are from, and what the index of `texts` counts.

    Returns
    -------
    timestamps : list of pandas.Timestamp
    is_date_certain : bool
        False if several orders are possible. They then give the same intervals.

    Raises
    ------
    InputError
        If a value is invalid, or the possible orders give different intervals.
    """
    candidates = []
    has_short_year = texts.str.match(r"\d\d[./-]\d\d[./-]\d\d\b").all()
    orders = [_DAY_FIRST, _MONTH_FIRST, _YEAR_FIRST] if has_short_year else [_DAY_FIRST, _MONTH_FIRST]
    for order in orders:
        parsed = [timestamp for text in texts if (timestamp := _parse_timestamp(text, order)) is not None]
        if len(parsed) == len(texts):
            candidates.append(parsed)
    if not candidates or len(set(map(is_time_of_day, texts))) > 1:
        invalid = (index for index, text in texts.items() if _parse_timestamp(text, r"1/1/\3") is None)
        index = next(invalid, texts.index[-1])
        raise InputError(
            f"The times in {source_name} are unclear, as {texts.to_dict()[index][:30]!r} in {index_name} {index}. "
            "Write them as 2024-01-31 14:05:00, or give numbers under seconds, minutes, hours or days."
        )
    if len({tuple(timestamp - parsed[0] for timestamp in parsed) for parsed in candidates}) > 1:
        first_fields = "the year, the day or the month" if has_short_year else "the day or the month"
        raise InputError(
            f"In {source_name}, {texts.iloc[-1]} could have {first_fields} first. Write dates as 2024-01-31."
        )
    return candidates[0], all(parsed == candidates[0] for parsed in candidates)


def _parse_timestamp(text: str, order: str) -> pd.Timestamp | None:
    """`order` rewrites the date as month/day/year. pandas alone would swap day and month in each row that needs it."""
    if not is_timestamp(text):
        return None
    text = re.sub(_YEAR_LAST, order, text)
    month = re.match(r"(?:\d{4}[./-])?(\d\d?)[./-]\d", text)
    if month and int(month[1]) > 12:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            timestamp = pd.Timestamp(text)
    except ValueError, OverflowError:
        return None
    return timestamp if timestamp.tzinfo else timestamp.tz_localize("UTC")
