"""Infers the order, the stage positions and any gaps of a set of files from their names."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath

from spinetrace.core.errors import InputError
from spinetrace.core.messages import Option

_DIGITS = re.compile(r"([0-9]+)")
_TIME_PREFIX = re.compile(r"(?<![a-z])(d|day|div|p|pnd|week|wk|h|hr|hour|min|sec)s?[-_ ]?$", re.IGNORECASE)
_TIME_SUFFIX = re.compile(r"[-_ ]?(d|day|dpi|week|wk|h|hr|hour|min|minute|s|sec|ms)s?(?![a-z])", re.IGNORECASE)
_DATE = re.compile(r"(19|20)?\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{4}|\d{6})?")
_MONTH_PREFIX = re.compile(r"(19|20)\d\d[-_.][01]\d[-_.]$")
_CHANNEL_PREFIX = re.compile(r"(?<![a-z])(c|ch|chan|channel)[-_ ]?$", re.IGNORECASE)
_SLICE_PREFIX = re.compile(r"(?<![a-z])(z|slice|plane)[-_ ]?$", re.IGNORECASE)
_POSITION = re.compile(
    r"(?<![a-z])(?:(?:pos|position|xy|scene|stage|fov)[-_ ]?\d+(?:_\d{3}$)?|(?:s|p|series)\d+(?=_t\d))",
    re.IGNORECASE,
)


def group_by_position(paths: Sequence[Path]) -> dict[str, list[Path]]:
    """Group files by the stage position in their names, as in Pos1 or s2_t7.

    Parameters
    ----------
    paths : sequence of Path

    Returns
    -------
    dict of str to list of Path
        Keys and paths are in natural order. If any name has no position, all paths are under the key "".
    """
    sorted_paths = sorted(paths, key=make_natural_sort_key)
    groups: dict[str, list[Path]] = {}
    for path in sorted_paths:
        match = _POSITION.search(path.name)
        groups.setdefault(match[0] if match else "", []).append(path)
    return {"": sorted_paths} if "" in groups else groups


def has_position_name(path: Path) -> bool:
    """Return whether the name of `path` includes a stage position."""
    return bool(_POSITION.search(path.name))


def make_natural_sort_key(path: PurePath) -> tuple[list[str | int], PurePath]:
    """Return a sort key that ignores case and compares digits as numbers, so that t2 precedes t10.

    Parameters
    ----------
    path : PurePath
        All of its components are compared. The path itself breaks ties.
    """
    tokens = _DIGITS.split(str(path))
    return [int(token) if index % 2 else token.casefold() for index, token in enumerate(tokens)], path


def find_outlier_name(names: Sequence[str]) -> str | None:
    """Find the first name that differs from the most common pattern in more than its numbers.

    Parameters
    ----------
    names : sequence of str
        File names. Their case and suffix are ignored.
    """
    patterns = [_DIGITS.sub("0", Path(name).stem.casefold()) for name in names]
    common_pattern = Counter(patterns).most_common(1)[0][0]
    return next((name for name, pattern in zip(names, patterns, strict=True) if pattern != common_pattern), None)


def infer_numbered_axis(names: Sequence[str]) -> str | None:
    """Infer which axis the number in a set of file names counts, and check that no number is missing.

    Parameters
    ----------
    names : sequence of str
        File names in natural order.

    Returns
    -------
    str or None
        T or Z if the names differ in exactly one number, and otherwise None.

    Raises
    ------
    InputError
        If a number is repeated or missing, or if there is a file for each channel, or for each slice of each frame.
    """
    tokens_by_name = [_DIGITS.split(name) for name in names]  # numbers are at the odd indices
    if find_outlier_name(names) or len({len(tokens) for tokens in tokens_by_name}) > 1:
        return None
    numbers_by_name = [tuple(map(int, tokens[1::2])) for tokens in tokens_by_name]
    for name, (numbers, next_numbers) in zip(names, itertools.pairwise(numbers_by_name), strict=False):
        if numbers == next_numbers:
            raise InputError(f"Another file has the same number as {name}. Keep one for each time point.")
    first_tokens = tokens_by_name[0]
    varying_indices = [
        index for index in range(1, len(first_tokens), 2) if len({int(tokens[index]) for tokens in tokens_by_name}) > 1
    ]
    for index in varying_indices:
        label = first_tokens[index - 1]
        if _CHANNEL_PREFIX.search(label) or (len(varying_indices) > 1 and _SLICE_PREFIX.search(label)):
            raise InputError(
                f"{names[0]} and the other files seem to be a file for each channel or slice. "
                "Give one file for each time point: merge them, or give those of one channel."
            )
    if len(varying_indices) != 1:
        return None
    index = varying_indices[0]
    prefix = "".join(first_tokens[:index])
    suffix = "".join(first_tokens[index + 1 :])
    number_texts = [tokens[index] for tokens in tokens_by_name]
    is_date = all(map(_DATE.fullmatch, number_texts)) or _MONTH_PREFIX.search(prefix)
    if not (is_date or _TIME_PREFIX.search(prefix) or _TIME_SUFFIX.match(suffix)):  # times may be irregular
        _require_regular_numbers(number_texts, prefix, suffix)
    return "Z" if _SLICE_PREFIX.search(prefix) else "T"


def get_named_axis(name: str) -> str:
    """Return Z if the last number in `name` counts slices, as in z-2.tif, and T otherwise."""
    prefix = re.sub(r"[-+]?[\d.]+\D*$", "", PurePath(name).stem)
    return "Z" if _SLICE_PREFIX.search(prefix) else "T"


def _require_regular_numbers(number_texts: Sequence[str], prefix: str, suffix: str) -> None:
    """Raise `InputError`, with the name of the first missing file, unless the numbers have a constant step."""
    numbers = [int(text) for text in number_texts]
    step = math.gcd(*(number - numbers[0] for number in numbers))
    if step == 2 and len(numbers) == 2:  # for 1 and 3, a missing 2 is more likely than a step of 2
        step = 1
    for text, (number, next_number) in zip(number_texts, itertools.pairwise(numbers), strict=False):
        if next_number - number > step:
            raise InputError(
                t"{prefix}{number + step:0{len(text)}d}{suffix} is missing from the series. "
                t"Copy it again, or renumber the files and give their real times, with {Option('times')}."
            )
