"""Converts the lengths, durations and dates in file headers to µm and seconds."""

import math
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from spinetrace.core.image.metadata import WAVELENGTH_RANGE_NM

_MAX_PIXEL_SIZE_UM = 20.0  # a larger value is a print resolution such as 72 dpi
_SI_PREFIXES = {
    24: ("Y", "yotta"), 21: ("Z", "zetta"), 18: ("E", "exa"), 15: ("P", "peta"), 12: ("T", "tera"), 9: ("G", "giga"),
    6: ("M", "mega"), 3: ("k", "kilo"), 2: ("h", "hecto"), 1: ("da", "deca"), 0: ("", ""), -1: ("d", "deci"),
    -2: ("c", "centi"), -3: ("m", "milli"), -6: ("µ", "micro"), -9: ("n", "nano"), -12: ("p", "pico"),
    -15: ("f", "femto"), -18: ("a", "atto"), -21: ("z", "zepto"), -24: ("y", "yocto"),
}  # fmt: skip


def _expand_prefixes(symbol: str, name: str, exponent: int) -> dict[str, float]:
    """Return the factor of a unit under each SI prefix, by symbol (as in OME-XML) and by name (as in OME-Zarr)."""
    return {
        spelling: float(f"1e{power + exponent}")
        for power, (prefix_symbol, prefix_name) in _SI_PREFIXES.items()
        for spelling in (prefix_symbol + symbol, prefix_name + name)
    }


_UM_PER_UNIT = {
    **_expand_prefixes("m", "meter", 6),
    **dict.fromkeys(["um", "\u03bcm", "\\u00b5m", "micron", "microns", "micrometers", "micrometre"], 1.0),
    **dict.fromkeys(["å", "angstrom"], 1e-4),
    **dict.fromkeys(["in", "inch"], 25400.0),
    **dict.fromkeys(["ft", "foot"], 304800.0),
    **dict.fromkeys(["yd", "yard"], 914400.0),
    **dict.fromkeys(["mi", "mile"], 1609344e3),
    "thou": 25.4,
    "li": 25400 / 12,
    "pt": 25400 / 72,
}
_SECONDS_PER_COMMON_UNIT = {
    **dict.fromkeys(["us", "µs", "\u03bcs"], 1e-6),
    **dict.fromkeys(["ms", "msec", "millisecond", "milliseconds"], 1e-3),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600.0),
    **dict.fromkeys(["d", "day", "days"], 86400.0),
    **dict.fromkeys(["w", "wk", "wks", "week", "weeks"], 604800.0),
}
_SECONDS_PER_UNIT = _expand_prefixes("s", "second", 0) | _SECONDS_PER_COMMON_UNIT


def convert_to_um(length: Any, unit: Any = "µm") -> float | None:
    """Convert a length from a header to µm.

    Parameters
    ----------
    length : any
        A number or its text. The sign is ignored.
    unit : any
        A symbol or a name, such as nm or micrometer.

    Returns
    -------
    float or None
        None if `length` is 0 or not a finite number, or if `unit` is unknown.
    """
    return _scale_magnitude(length, _get_factor(_UM_PER_UNIT, unit))


def convert_to_seconds(duration: Any, unit: Any = "s") -> float | None:
    """Convert a duration from a header to seconds.

    Parameters
    ----------
    duration : any
        A number or its text. The sign is ignored.
    unit : any
        A symbol or a name, such as ms or minute.

    Returns
    -------
    float or None
        None if `duration` is 0 or not a finite number, or if `unit` is unknown.
    """
    return _scale_magnitude(duration, _get_factor(_SECONDS_PER_UNIT, unit))


def convert_wavelength(wavelength: Any, unit: Any = "nm") -> float | None:
    """Convert a wavelength from a header to nm.

    Parameters
    ----------
    wavelength, unit : any
        As for `convert_to_um`.

    Returns
    -------
    float or None
        None outside `WAVELENGTH_RANGE_NM`, since headers have placeholders such as 0 and 1.
    """
    value = _scale_magnitude(wavelength, 1000 * _get_factor(_UM_PER_UNIT, unit))
    return round(value, 6) if value and WAVELENGTH_RANGE_NM[0] <= value <= WAVELENGTH_RANGE_NM[1] else None


def get_time_unit(word: str) -> float | None:
    """Return the seconds in a unit that a user typed, or None if it is unknown.

    Parameters
    ----------
    word : str
        A symbol or a name in any case, such as min or Days. Here m means minutes.
    """
    return _SECONDS_PER_COMMON_UNIT.get(word.lower())


def convert_voxel_size(sizes: Mapping[str, Any], unit: Any = "µm") -> dict[str, Any]:
    """Convert a voxel size from a header to the `pixel_size` and `z_step` fields of `LazyImage`.

    Parameters
    ----------
    sizes : mapping of str to any
        Length by axis letter: Z, Y and X. Any may be absent, and Y defaults to X.
    unit : any
        As for `convert_to_um`.

    Returns
    -------
    dict
        Each value is in µm, or is None if it is unknown or implausible.
    """
    z, y, x = (convert_to_um(sizes.get(axis), unit) for axis in "ZYX")
    pixel_size = (y or x, x) if x and max(y or x, x) < _MAX_PIXEL_SIZE_UM else None
    return {"pixel_size": pixel_size, "z_step": z}


def parse_iso_time(text: str) -> float | None:
    """Parse an ISO 8601 date and time.

    Parameters
    ----------
    text : str
        Without a time zone it is in UTC.

    Returns
    -------
    float or None
        Seconds since 1970, or None if `text` is invalid.
    """
    with suppress(ValueError):
        parsed = datetime.fromisoformat(text.strip())
        return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
    return None


def _get_factor(factors: Mapping[str, float], unit: Any) -> float:
    """Return 0 for an unknown `unit`. The exact case has priority, since Ms is not ms."""
    text = str(unit).strip()
    return factors.get(text) or factors.get(text.lower(), 0)


def _scale_magnitude(value: Any, factor: float) -> float | None:
    """Return `abs(value) * factor`, or None unless that is a finite positive number."""
    try:
        magnitude = abs(float(value)) * factor
    except TypeError, ValueError:
        return None
    return magnitude if 0 < magnitude < math.inf else None
