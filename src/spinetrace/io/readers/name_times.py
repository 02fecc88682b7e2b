"""Acquisition times and signed numbers in the names of a set of files."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np
import pandas as pd

from spinetrace.core.errors import InputError
from spinetrace.core.numerics.compiled import Array
from spinetrace.io.readers.file_names import make_natural_sort_key
from spinetrace.io.readers.time_components import DAY_SECONDS, TimeComponent, combine_components
from spinetrace.io.readers.timestamps import parse_timestamps
from spinetrace.io.readers.units import get_time_unit

_NUMBER = r"\d+(?:[.,]\d+)?"
_SUFFIX_UNIT = r"(?:days?|d|dpi|div|weeks?|wks?|hours?|hrs?|h|minutes?|mins?|seconds?|secs?|s)(?![a-z])"
_PREFIX_UNIT = r"(?:day|div|dpi|pnd|week|wk)"
_DURATION = re.compile(
    rf"""
    (?P<sign>[-+]?)(?<!\d)(?:
        (?P<hours>\d+)h(?P<minutes>[0-5]\d)(?![\da-z])                                # 1h30
      | (?P<value>{_NUMBER})(?:
            (?P<unit>{_SUFFIX_UNIT})(?:(?!\d)|(?={_NUMBER}{_SUFFIX_UNIT}))            # 30min, 1d12h; not cell1day4
          | [-_ ](?!{_PREFIX_UNIT}[-_ ]\d)(?P<spaced_unit>{_SUFFIX_UNIT})(?![-+]?\d)  # 30 min; not cell1_day_4
        )
    )
    | (?:
        (?<![a-z])(?P<prefix_unit>{_PREFIX_UNIT}(?:[_ ])?|d|hour|hr|h|min|sec)        # day4, day_4, d4
      | (?<![a-z])(?-i:P)(?=[1-9]\d)                                                  # postnatal day, as in P30
    )(?P<prefix_sign>[-+]?)(?P<prefix_value>{_NUMBER})(?!\d|{_SUFFIX_UNIT}(?!\d))
    """,
    re.IGNORECASE | re.VERBOSE,
)
_YEAR = r"(?:19|20)\d\d"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    rf"""(?<!\d)(?:
        (?P<year>{_YEAR})(?P<separator>[-_.]?)(?P<month>0[1-9]|1[0-2])(?P=separator)(?P<day>[0-3]\d)
      | (?P<year_last>\d\d?(?P<last_separator>[-_.])\d\d?(?P=last_separator){_YEAR})
      | (?P<worded>\d\d?[-_ ]?{_MONTH}[-_ ]?{_YEAR}|{_MONTH}[-_ ]?\d\d?,?[-_ ]?{_YEAR})
    )
    # Hour 00 is excluded, since 0001 is more likely a counter.
    (?:[-_ T]?(?P<hour>0[1-9]|1\d|2[0-3])[-_.h]?(?P<minute>[0-5]\d)(?:[-_.]?(?P<second>[0-5]\d))?(?![a-z]))?(?!\d)""",
    re.IGNORECASE | re.VERBOSE,
)
_SIGNED_NUMBER = re.compile(rf"([-+]?{_NUMBER})")
_EXTENSION = re.compile(r"(?:\.ome)?\.[a-z]\w{1,4}$", re.IGNORECASE)


@dataclass(frozen=True)
class NameTimes:
    """The times that a set of file names state.

    Attributes
    ----------
    seconds : (name_count,) float64
        In the order of the names.
    is_dated : bool
        Whether `seconds` counts from 1970.
    """

    seconds: Array
    is_dated: bool


def parse_name_times(names: Sequence[str]) -> NameTimes | None:
    """Return the time that each name states with a unit or as a date, or None unless all are stated and distinct.

    Parameters
    ----------
    names : sequence of str
        File names, such as cell_day4.tif, 1h30.tif or 2024-01-31.tif.

    Raises
    ------
    InputError
        If the order of the dates depends on whether the day or the month is first.
    """
    stems = _get_stems(names)
    components: list[TimeComponent] = []
    dates = [_DATE.search(stem) for stem in stems]
    if all(dates) and (component := _parse_dates([match for match in dates if match])):
        components.append(component)
        stems = [_DATE.sub("/", stem, count=1) for stem in stems]
    date_component = components[0] if components else None
    durations = [list(_DURATION.finditer(stem)) for stem in stems]
    if all(durations):
        components.append(_parse_durations(durations))
        stems = [re.sub(r"/[-_ /]*/", "/", _DURATION.sub("/", stem)) for stem in stems]
    if not components or len({re.sub(r"\d+", "0", stem.casefold()) for stem in stems}) > 1:
        return None
    try:
        seconds = combine_components(components, "the file names")
    except InputError:
        return None
    order = np.argsort(seconds)
    if not np.diff(seconds[order]).all():
        return None
    # Another counter in the names that contradicts the times means that they are not acquisition times.
    if not date_component and not any(_is_sorted([texts[index] for index in order]) for texts in (stems, names)):
        return None
    if date_component:
        seconds = seconds - seconds[order[0]] + date_component.seconds[order[0]]
    return NameTimes(seconds, is_dated=date_component is not None)


def parse_signed_numbers(names: Sequence[str]) -> list[float] | None:
    """Parse the signed number in each name, as in t-10.tif and t+2.tif.

    Parameters
    ----------
    names : sequence of str
        File names.

    Returns
    -------
    list of float or None
        None unless the names differ in only one number, whose values are distinct and include a sign.
    """
    tokens_by_name = [_SIGNED_NUMBER.split(stem.casefold()) for stem in _get_stems(names)]
    if len({tuple(tokens[::2]) for tokens in tokens_by_name}) > 1:
        return None
    varying_indices = [
        index for index in range(1, len(tokens_by_name[0]), 2) if len({tokens[index] for tokens in tokens_by_name}) > 1
    ]
    if len(varying_indices) != 1:
        return None
    texts = [tokens[varying_indices[0]] for tokens in tokens_by_name]
    signs = [text[0] if text[0] in "-+" else "" for text in texts]
    if not any(signs) or _is_separator(signs, "".join(tokens_by_name[0][: varying_indices[0]])):
        return None
    numbers = [_parse_number(text) for text in texts]
    return numbers if len(set(numbers)) == len(numbers) else None


def _get_stems(names: Sequence[str]) -> list[str]:
    """Remove the extensions, and replace the Unicode minus sign with a hyphen."""
    return [_EXTENSION.sub("", name).replace("−", "-") for name in names]


def _is_sorted(names: Sequence[str]) -> bool:
    keys = [make_natural_sort_key(PurePath(name))[0] for name in names]
    return all(first <= second for first, second in itertools.pairwise(keys))


def _is_separator(signs: Sequence[str], preceding_text: str) -> bool:
    """Return whether a hyphen joins words, as in cell-1 and cell-2, and is no minus sign."""
    return set(signs) == {"-"} and preceding_text[-1:] not in ("", "_", "(", "-")


def _parse_number(text: str) -> float:
    return float(text.replace(",", "."))


def _parse_durations(matches_by_name: Sequence[Sequence[re.Match[str]]]) -> TimeComponent:
    """Sum the signed durations in each name, as in 1d12h."""
    totals = np.zeros(len(matches_by_name))
    signs = np.ones(len(matches_by_name))
    units = []
    for term_index in range(max(map(len, matches_by_name))):
        matches = {
            index: name_matches[term_index]
            for index, name_matches in enumerate(matches_by_name)
            if term_index < len(name_matches)
        }
        typed_signs = [match["sign"] or match["prefix_sign"] or "" for match in matches.values()]
        first_match = next(iter(matches.values()))
        is_separator = _is_separator(
            typed_signs, first_match.string[: first_match.start("sign" if first_match["sign"] else "prefix_sign")]
        )
        for (index, match), sign in zip(matches.items(), typed_signs, strict=True):
            is_continuation = term_index and not sign and matches_by_name[index][term_index - 1].end() == match.start()
            if not is_continuation:  # the sign of -1h30min applies to both terms
                signs[index] = -1 if sign == "-" and not is_separator else 1
            value, unit = _parse_duration(match)
            totals[index] += signs[index] * value * unit
            units.append(unit)
    return TimeComponent("durations", totals, min(units))


def _parse_duration(match: re.Match[str]) -> tuple[float, float]:
    """Return the unsigned value, and the seconds in its unit."""
    if match["hours"]:
        return 60 * float(match["hours"]) + float(match["minutes"]), 60
    word = match["unit"] or match["spaced_unit"] or match["prefix_unit"] or "day"
    return _parse_number(match["value"] or match["prefix_value"]), get_time_unit(word.strip("_ ")) or DAY_SECONDS


def _parse_dates(matches: Sequence[re.Match[str]]) -> TimeComponent | None:
    """Return the dates as seconds since 1970, or None if they are invalid or ambiguous."""
    has_time = all(match["hour"] for match in matches)
    texts = []
    for match in matches:
        if match["year"]:
            text = "{year}-{month}-{day}".format_map(match)
        elif match["year_last"]:
            text = match["year_last"].replace("_", "-")
        else:
            text = " ".join(re.findall(r"[a-zA-Z]+|\d{4}$|\d\d?(?=\D|\d{4}$)", match["worded"]))
        if has_time:
            text += f" {match['hour']}:{match['minute']}:{match['second'] or '00'}"
        texts.append(text)
    try:
        timestamps, is_date_certain = parse_timestamps(pd.Series(texts), "the file names")
    except InputError:
        is_date_certain = False
    if not is_date_certain:
        _require_unambiguous_order(matches)
        return None
    seconds = np.array([timestamp.timestamp() for timestamp in timestamps])
    return TimeComponent("dates", seconds, 1 if has_time else DAY_SECONDS)


def _require_unambiguous_order(matches: Sequence[re.Match[str]]) -> None:
    """Dates with the year last are read in natural order only if that is their order in both interpretations."""
    if not all(match["year_last"] for match in matches):
        return
    dates = sorted(tuple(map(int, re.findall(r"\d+", match["year_last"]))) for match in matches)
    if dates != sorted(dates, key=lambda date: date[::-1]) or dates != sorted(dates, key=lambda date: (date[2], *date)):
        raise InputError(
            f"The date in {matches[-1].string} could have the day or the month first, which changes the order of the "
            "files. Write the dates in the names as 2024-01-31."
        )
