"""The NWB metadata of a sheet's row: its `nwb_*` options, and the user's own columns that state the same."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from spinetrace.core.errors import InputError
from spinetrace.core.image.metadata import OPTION_PREFIX, Metadata

_HEADER_PATTERNS = {
    "start_time": r"(session )?start time|(acquisition|imaging|session) date",
    "fallback_start_time": r"date",
    "subject": r"(animal|mouse|rat|subject)( id)?",
    "species": r"species",
    "sex": r"sex",
    "age": r"age( in)?( (?P<unit>days|d|weeks|wk|months))?",
    "indicator": r"indicator|fluorophore",
    "location": r"location|(brain )?region|brain area",
    "excitation_nm": r"(excitation|(excitation )?wavelength)( nm)?",
    "emission_nm": r"emission( wavelength)?( nm)?",
}


def infer_nwb_options(cells: Mapping[str, str]) -> dict[str, str]:
    """Return `nwb_*` options from the user's own columns, such as animal and sex.

    Those columns have no prescribed format, so a value that NWB cannot take is skipped and stays unknown.

    Parameters
    ----------
    cells : mapping of str to str
        The row's text by header, without the columns that are options.
    """
    options: dict[str, str] = {}
    for header, text in cells.items():
        words = " ".join(re.findall(r"[a-z]+", header.lower()))
        for name, pattern in _HEADER_PATTERNS.items():
            match = re.fullmatch(pattern, words)
            if not (match and text.strip()):
                continue
            unit = match.groupdict().get("unit")
            value = f"{text.strip()} {unit}" if unit and text.strip()[0].isdigit() else text.strip()
            with suppress(InputError):
                Metadata.from_options({OPTION_PREFIX + name.removeprefix("fallback_"): value})
                options.setdefault(OPTION_PREFIX + name, value)
    return options


def select_nwb_options(options: Mapping[str, Any]) -> dict[str, str]:
    """Return the `nwb_*` entries of a row's options."""
    return {name: value for name, value in options.items() if name.startswith(OPTION_PREFIX)}


def apply_nwb_options(metadata: Metadata, options: Mapping[str, str]) -> Metadata:
    """Return the image's metadata, overridden by a row's options.

    Parameters
    ----------
    metadata : Metadata
        From the image file or the project.
    options : mapping of str to str
        From `select_nwb_options`. A start time inferred from a column named date may be that of another event, so it
        is used only if there is no other.
    """
    fallback = Metadata.from_options({"nwb_start_time": options.get("nwb_fallback_start_time")})
    return fallback.merge_overrides(metadata).merge_overrides(Metadata.from_options(options))
