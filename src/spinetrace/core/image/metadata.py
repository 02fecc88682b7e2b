"""Acquisition metadata that NWB records. No measurement depends on it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime, time, timedelta
from typing import Any, Self

from spinetrace.core.errors import InputError
from spinetrace.core.messages import Option

OPTION_PREFIX = "nwb_"
"""Each field is an option under this prefix, so that no option has the name of a user's own column."""
_SEXES = {"m": "M", "male": "M", "f": "F", "female": "F", "u": "U", "unknown": "U", "o": "O", "other": "O"}
_SPECIES = {"mouse": "Mus musculus", "rat": "Rattus norvegicus", "human": "Homo sapiens"}
_NCBI_TAXON = re.compile(r"http://purl\.obolibrary\.org/obo/NCBITaxon_\d+")
_NUMBER = r"\d+(?:\.\d+)?"
_ISO_DURATION = rf"P(?=\d)(?:{_NUMBER}Y)?(?:{_NUMBER}M)?(?:{_NUMBER}W)?(?:{_NUMBER}D)?"
_AGE_WITH_UNIT = re.compile(rf"({_NUMBER}) ?(D|DAY|W|WK|WEEK|MO|MONTH|Y|YR|YEAR)S?(?: OLD)?")
WAVELENGTH_RANGE_NM = 200.0, 2500.0
_MAX_UTC_OFFSET = timedelta(hours=14)


@dataclass(frozen=True)
class Metadata:
    """Metadata of an acquisition. None means unknown. `METADATA_FIELDS` describes every field.

    Attributes
    ----------
    start_time : datetime or None
        Of the first frame, with a time zone.
    age : str or None
        An ISO 8601 duration, or a range of two.
    """

    start_time: datetime | None = None
    subject: str | None = None
    species: str | None = None
    sex: str | None = None
    age: str | None = None
    indicator: str | None = None
    location: str | None = None
    excitation_nm: float | None = None
    emission_nm: float | None = None

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Parse the `nwb_*` entries of `options`. Other keys and empty values are ignored.

        Raises
        ------
        InputError
            If a value is invalid. The message names the option and the expected format.
        """
        values = {}
        for name, spec in METADATA_FIELDS.items():
            value = options.get(OPTION_PREFIX + name)
            text = "" if value is None else " ".join(str(value).split())
            if not text:
                continue
            try:
                values[name] = spec.parse(text)
            except (KeyError, ValueError, OverflowError) as error:
                option = Option(OPTION_PREFIX + name, text)
                raise InputError(t"{option} is not valid. Expected: {spec.description}") from error
        return cls(**values)

    def to_options(self) -> dict[str, str]:
        """Return the known values as text, for `from_options`."""
        return {OPTION_PREFIX + name: str(value) for name, value in vars(self).items() if value is not None}

    def merge_overrides(self, overrides: Metadata) -> Self:
        """Return a copy with the known values of `overrides`. A date alone keeps a known time on that date."""
        changes = {name: value for name, value in vars(overrides).items() if value is not None}
        start = overrides.start_time
        if start and self.start_time and start.time() == time() and start.date() == self.start_time.date():
            del changes["start_time"]
        return replace(self, **changes)

    def list_unknown_fields(self) -> list[str]:
        """Return the names of the fields that are None."""
        return [field.name for field in fields(self) if getattr(self, field.name) is None]


@dataclass(frozen=True)
class FieldSpec:
    """How a metadata field is presented and parsed.

    Attributes
    ----------
    label, description : str
        Shown in forms and error messages.
    parse : callable
        Converts text to the value. Raises KeyError or ValueError for invalid text.
    """

    label: str
    description: str
    parse: Callable[[str], Any] = str


def _parse_start_time(text: str) -> datetime:
    start = datetime.fromisoformat(text)
    start = start.replace(tzinfo=start.tzinfo or UTC)
    if start > datetime.now(UTC) + _MAX_UTC_OFFSET:
        raise ValueError("start_time is in the future")
    return start


def _parse_species(text: str) -> str:
    if _NCBI_TAXON.fullmatch(text):
        return text
    if re.fullmatch(r"[A-Za-z]+ [A-Za-z]+", text):
        return text.capitalize()
    return _SPECIES[text.lower()]


def _parse_age(text: str) -> str:
    text = text.upper()
    if re.fullmatch(rf"{_ISO_DURATION}(?:/(?:{_ISO_DURATION})?)?", text):
        return text
    if postnatal_day := re.fullmatch(r"P(?:ND)? ?(\d+)", text):
        return f"P{postnatal_day[1]}D"
    if match := _AGE_WITH_UNIT.fullmatch(text.replace(",", ".")):
        return f"P{match[1]}{match[2][0]}"
    raise ValueError("age has no unit")


def _parse_wavelength(text: str) -> float:
    wavelength = float(text.lower().removesuffix("nm").replace(",", "."))
    if not WAVELENGTH_RANGE_NM[0] <= wavelength <= WAVELENGTH_RANGE_NM[1]:
        raise ValueError("wavelength is out of range")
    return wavelength


METADATA_FIELDS = {
    "start_time": FieldSpec(
        "Start time", "The past date and time of the first frame, as in 2024-03-01 14:05+01:00.", _parse_start_time
    ),
    "subject": FieldSpec("Subject", "The identifier of the animal."),
    "species": FieldSpec("Species", "A Latin binomial, as in Mus musculus; or mouse, rat or human.", _parse_species),
    "sex": FieldSpec("Sex", "M, F, O (other) or U (unknown).", lambda text: _SEXES[text.lower()]),
    "age": FieldSpec("Age", "The age at the first frame, as in 12 weeks, P90 or P90D.", _parse_age),
    "indicator": FieldSpec("Indicator", "The fluorophore of the tracked channel, as in EGFP."),
    "location": FieldSpec("Location", "The brain region; for a mouse an Allen atlas term, as in CA1 or VISp."),
    "excitation_nm": FieldSpec("Excitation (nm)", "The excitation wavelength, 200 to 2500 nm.", _parse_wavelength),
    "emission_nm": FieldSpec("Emission (nm)", "The emission wavelength, 200 to 2500 nm.", _parse_wavelength),
}
OPTIONS = tuple(OPTION_PREFIX + name for name in METADATA_FIELDS)
