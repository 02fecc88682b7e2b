"""Reads a study's sheet, and distinguishes the columns that are options of `track` from the user's own columns."""

import difflib
import inspect
import logging
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from spinetrace.api import tracking
from spinetrace.core.errors import InputError
from spinetrace.core.image.metadata import Metadata
from spinetrace.core.messages import Option
from spinetrace.core.settings import Settings, parse_pixel_size
from spinetrace.io.exports import parse_extra_outputs
from spinetrace.io.spreadsheets import unescape_cell
from spinetrace.io.tables import read_sheet
from spinetrace.study.metadata import infer_nwb_options

FILE_KEYWORDS = (
    *("image", "seeds", "anchors", "start", "marks", "stretch", "swc"),
    *("landmarks", "reference_stretches", "prior", "times"),
)
"""The options whose values are paths."""
_SETTING_NAMES = [field.name for field in fields(Settings)]
_EXCLUDED_KEYWORDS = {"out", "project", "progress", "settings"}
KEYWORDS = {*inspect.signature(tracking.track).parameters, *_SETTING_NAMES, "name"} - _EXCLUDED_KEYWORDS
"""The options that a column can set."""
_KEYWORDS_BY_SPELLING = {name.replace("_", ""): name for name in KEYWORDS}
_MICRON_SUFFIX = re.compile(r"[\s_(\[]+[uµμ]m[)\]]?$")
_WORKSHEET_COLUMN = "worksheet"
logger = logging.getLogger("spinetrace")


def format_column(option: Option) -> str:
    """Return the sheet column that sets `option`: "the column z_step" or "TZYX in the column axes"."""
    column = f"the column {option.name}"
    return column if option.value is None else f"{option.value} in {column}"


@dataclass(frozen=True)
class Row:
    """One row of a sheet, which describes one series.

    Attributes
    ----------
    line : int or str
        The line number, followed by the worksheet if the workbook has several.
    cells : dict of str to str
        The text as typed, by header.
    base_directory : Path
        The directory that the row's relative paths start from.
    """

    line: int | str
    cells: dict[str, str]
    base_directory: Path

    @property
    def files(self) -> dict[str, Path]:
        """The absolute paths of the row's input files, by keyword."""
        return {
            name: self.base_directory / Path(text.replace("\\", "/")).expanduser()
            for name, text in get_option_texts(self.cells).items()
            if name in FILE_KEYWORDS
        }

    def parse_options(self) -> dict[str, Any]:
        """Return the row's keyword arguments for `track`, including NWB metadata inferred from the user's columns.

        Raises
        ------
        InputError
            If the row has no image, or a value is invalid.
        """
        texts = get_option_texts(self.cells)
        if "image" not in texts:
            raise InputError("The cell under image is empty. Give the path of the series.")
        options = {name: _parse_option(name, text) for name, text in texts.items() if name != "name"}
        setting_texts = {name: texts[name].replace(",", ".") for name in _SETTING_NAMES if name in texts}
        settings = Settings.from_mapping(setting_texts)
        Metadata.from_options(options)  # an invalid value fails the row before it is tracked
        user_cells = {header: text for header, text in self.cells.items() if not get_option_keyword(header)}
        setting_values = {name: getattr(settings, name) for name in setting_texts}
        return infer_nwb_options(user_cells) | options | setting_values | self.files


def read_rows(path: Path) -> list[Row]:
    """Read a sheet, and warn about each header that looks like a misspelt option.

    Parameters
    ----------
    path : Path
        A CSV or .xlsx file with a column image.

    Raises
    ------
    InputError
        If the file cannot be read, two columns set the same option, or two worksheets list the same series.
    """
    table = read_sheet(path, ["image"], worksheet_column=_WORKSHEET_COLUMN)
    headers_by_keyword: dict[str, str] = {}
    for header in table.columns:
        keyword = get_option_keyword(header)
        if keyword:
            first_header = headers_by_keyword.setdefault(keyword, header)
            if first_header != header:
                raise InputError(f"{path.name} gives {keyword} twice, as {first_header} and {header}. Remove one.")
        else:
            # Entries that look the same must be one group, whichever computer they were typed or pasted on.
            table[header] = [unicodedata.normalize("NFC", text).replace("\xa0", " ") for text in table[header]]
            _warn_if_misspelt(header)
    rows = [
        Row(line, dict(zip(table.columns, map(unescape_cell, cells), strict=True)), path.absolute().parent)
        for line, *cells in table.itertuples(name=None)
    ]
    _check_worksheets(path, rows)
    return rows


def format_relative_path(base_directory: Path, path: Path) -> str:
    """Format a path relative to a directory, so that a study can be moved together with its files.

    Parameters
    ----------
    base_directory : Path
    path : Path
        If it is a symbolic link, the link itself is referred to.

    Returns
    -------
    str
        With forward slashes. Absolute if the two are on different drives.
    """
    base_directory = base_directory.resolve()
    path = path.parent.resolve() / path.name
    if path.anchor == base_directory.anchor:
        path = path.relative_to(base_directory, walk_up=True)
    return path.as_posix()


def get_option_keyword(header: str) -> str | None:
    """Return the keyword of the option that a column sets, or None for one of the user's own columns.

    Parameters
    ----------
    header : str
        Case, spaces, hyphens, underscores and a trailing "µm" are ignored.
    """
    return _KEYWORDS_BY_SPELLING.get(_normalize_header(header))


def get_option_texts(cells: Mapping[str, str]) -> dict[str, str]:
    """Return the stripped text of each option that a row fills in, by keyword.

    Parameters
    ----------
    cells : mapping of str to str
        The row's text by header.
    """
    texts = {}
    for header, text in cells.items():
        keyword = get_option_keyword(header)
        if keyword and text.strip():
            texts[keyword] = text.strip()
    return texts


def find_column(name: str, headers: Iterable[str]) -> str | None:
    """Return the first header that matches a name, or None.

    Parameters
    ----------
    name : str
        Case, spaces, hyphens, underscores and a trailing "µm" are ignored.
    headers : iterable of str
    """
    return next((header for header in headers if _normalize_header(header) == _normalize_header(name)), None)


def _warn_if_misspelt(header: str) -> None:
    """Warn if the header of a user's column, without any bracketed unit, is close to an option's keyword."""
    spelling = _normalize_header(re.split(r"[(\[]", header)[0])
    candidates = [name for name in _KEYWORDS_BY_SPELLING if name.startswith("nwb") == spelling.startswith("nwb")]
    close_matches = difflib.get_close_matches(spelling, candidates, n=1, cutoff=0.85)
    if close_matches:
        keyword = _KEYWORDS_BY_SPELLING[close_matches[0]]
        logger.warning("The column %s is kept as your own. To make it an option, name it %s.", header, keyword)


def _check_worksheets(path: Path, rows: Iterable[Row]) -> None:
    """Raise InputError if two worksheets list one series: the second may be a copy, which would count it twice."""
    first_rows: dict[tuple[str | None, ...], Row] = {}
    for row in rows:
        texts = get_option_texts(row.cells)
        first_row = first_rows.setdefault((texts.get("image"), texts.get("stage_position")), row)
        has_several_worksheets = isinstance(row.line, str)
        is_in_other_worksheet = first_row.cells.get(_WORKSHEET_COLUMN) != row.cells.get(_WORKSHEET_COLUMN)
        if has_several_worksheets and "image" in texts and is_in_other_worksheet:
            raise InputError(
                f"{path.name} lists {texts['image']} in line {first_row.line} and in line {row.line}. "
                "Keep each image in one worksheet, and move any copy of the sheet out of the workbook."
            )


def _normalize_header(header: str) -> str:
    return re.sub(r"[\s_-]", "", _MICRON_SUFFIX.sub("", header.lower().strip()))


def _parse_integer(text: str) -> int:
    """Parse an integer that a spreadsheet may have written as 2.0 or 2,0."""
    return int(re.sub(r"[.,]0+$", "", text))


# For each option that is not passed on as text: its parser, and the expected value as an error message describes it.
_PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "pixel_size": (parse_pixel_size, "µm"),
    "z_step": (lambda text: float(text.replace(",", ".")), "µm, as in 0.5"),
    "channel": (_parse_integer, "a whole number, counted from 0"),
    "stage_position": (_parse_integer, "a whole number, counted from 0"),
    "start_frame": (_parse_integer, "a whole number, counted from 0"),
    "also": (parse_extra_outputs, "kinds of export"),
}


def _parse_option(name: str, text: str) -> Any:
    """Convert the text of the option `name` to its value, or raise InputError."""
    parse, expected = _PARSERS.get(name, (str, ""))
    try:
        return parse(text)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{name} cannot be {text!r}. Give {expected}.") from error
