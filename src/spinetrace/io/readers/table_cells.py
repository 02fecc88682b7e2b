"""Reads the cells of a CSV or Excel table as text, and detects its encoding, separator and header line."""

import csv
import io
import itertools
import logging
import math
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import charset_normalizer
import pandas as pd

from spinetrace.core.errors import InputError
from spinetrace.io.readers.worksheets import read_worksheets

_MAX_FILE_BYTES = 20_000_000
_MAX_CELL_COUNT = 5_000_000
_MAX_HEADER_LINE = 50
# Encodings of spreadsheet exports, by priority: UTF-8 bytes are also valid cp1252, but rarely the reverse.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_MAX_WESTERN_CHAOS = 0.2  # charset_normalizer's default threshold: text over it is in another code page
_END_MARKER = "\ufffe"  # a noncharacter
_Rows = Iterator[tuple[int, list[str]]]
logger = logging.getLogger("spinetrace")


def read_cells(
    path: Path, required_groups: Sequence[Sequence[str]], worksheet_column: str | None = None
) -> pd.DataFrame:
    """Read the rows below the first line that has all required column names.

    Parameters
    ----------
    path : Path
        A CSV or .xlsx file.
    required_groups : sequence of sequence of str
        Groups of alternative names. The header must have one name, in any case, from each group.
    worksheet_column : str, optional
        If given, the rows of all worksheets with such a header are concatenated, with the worksheet's name in this
        column and in the index.

    Returns
    -------
    pandas.DataFrame
        Text cells, indexed by line number.

    Raises
    ------
    InputError
        If the file is unreadable, too large or malformed, has no such header or no rows, or has several such
        worksheets and `worksheet_column` is None.
    """
    try:
        _check_size(path, path.stat().st_size)
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns about unsupported styles
            tables = _read_tables(path, required_groups)
    except InputError:
        raise
    except Exception as error:  # a damaged workbook can raise any exception
        cause = getattr(error, "strerror", None) or "it is damaged, or not a table"
        raise InputError(f"Cannot read {path}: {cause}. Give the path of a CSV or .xlsx file.") from error
    tables = {name: table for name, table in tables.items() if len(table)}
    if not tables:
        raise InputError(f"{path.name} has a header but no rows.")
    if len(tables) == 1:
        return tables.popitem()[1]
    if worksheet_column is None:
        raise InputError(
            f"{path.name} has this table in the worksheets {', '.join(tables)}. Put all its rows in one worksheet, "
            "or save the one to use as a file of its own."
        )
    return _concatenate_worksheets(path, tables, worksheet_column)


def _check_size(path: Path, size: float) -> None:
    if size > _MAX_FILE_BYTES:
        raise InputError(
            f"{path.name} is over {_MAX_FILE_BYTES // 10**6} MB, too large for this table. Check the path."
        )


def _read_tables(path: Path, required_groups: Sequence[Sequence[str]]) -> dict[str, pd.DataFrame]:
    """Return each table whose header satisfies `required_groups`, by worksheet name or by CSV separator."""
    is_workbook = zipfile.is_zipfile(path) or path.suffix.lower() == ".xlsx"
    if is_workbook:
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))
    tables = {}
    skipped_names = []
    fewest_missing_groups = list(required_groups)
    for name, rows in read_worksheets(path) if is_workbook else _split_text(path):
        has_text = False
        for _, row in itertools.islice(rows, _MAX_HEADER_LINE):
            names = {column_name.lower() for column_name in _strip_cells(row)}
            missing_groups = [group for group in required_groups if names.isdisjoint(map(str.lower, group))]
            has_text |= any(names)
            if not missing_groups and any(names):
                tables[name] = _read_rows(path, _strip_cells(row), rows, required_groups)
                break
            fewest_missing_groups = min(fewest_missing_groups, missing_groups, key=len)
        if tables and not is_workbook:
            return tables
        if has_text and name not in tables:
            skipped_names.append(name)
    if not tables:
        missing_text = " and no column ".join("/".join(filter(str.isalpha, group)) for group in fewest_missing_groups)
        raise InputError(
            f"{path.name} has no column {missing_text}. Give a CSV or .xlsx table whose header names its columns."
        )
    if skipped_names:
        columns = ", ".join(group[0] for group in required_groups)
        logger.warning(
            "%s: worksheet %s is not read, as it lacks a header with %s.", path.name, ", ".join(skipped_names), columns
        )
    return tables


def _split_text(path: Path) -> Iterator[tuple[str, _Rows]]:
    """Yield each candidate separator, with the rows that it gives."""
    decodings = charset_normalizer.from_path(
        path, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    text = min(decodings, key=lambda decoding: _ENCODINGS.index(decoding.encoding), default=None)
    if text is None or (text.encoding == "cp1252" and text.chaos >= _MAX_WESTERN_CHAOS):
        raise InputError(f"{path.name} is not a table in Unicode or Western text. Save it as CSV UTF-8 or .xlsx.")

    def iterate_rows(separator: str) -> _Rows:
        """Yield each row with the number of its first line, since a quoted cell can span lines."""
        # An unclosed quote puts all later rows into one cell, which then ends with the marker.
        lines = io.StringIO(f"{text}\n{_END_MARKER}", newline="")
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        line = 1
        for row in reader:
            if row != [_END_MARKER]:
                yield line, row
            line = reader.line_num + 1

    return ((separator, iterate_rows(separator)) for separator in ",;\t| ")


def _read_rows(path: Path, header: list[str], rows: _Rows, required_groups: Sequence[Sequence[str]]) -> pd.DataFrame:
    """Collect the data rows. Blank lines, repeated headers and comments are skipped."""
    required_names = {name.lower() for group in required_groups for name in group}
    required_indices = [index for index, name in enumerate(header) if name.lower() in required_names]
    cells = {}
    comment_lines = []
    cell_count = 0
    for line, row in rows:
        cell_count += max(len(row), len(header) if row else 1)
        if cell_count > _MAX_CELL_COUNT:
            raise InputError(f"{path.name} has over {_MAX_CELL_COUNT} cells, too many for this table. Check the path.")
        if not "".join(row).strip() or _strip_cells(row) == header:
            continue
        if row[-1].endswith(_END_MARKER):
            raise InputError(f'Line {line} of {path.name} has a quote (") that is never closed. Close or remove it.')
        row += [""] * (len(header) - len(row))
        # "# 12" is an animal's number, not a comment, if the row also has its required cells.
        has_data = all(row[index].strip() not in ("", row[0].strip()) for index in required_indices)
        if row[0].startswith("# ") and not has_data:
            comment_lines.append(str(line))
        elif "".join(row[len(header) :]).strip():
            raise InputError(
                f"Line {line} of {path.name} has more cells than the header. Is a comma used as a decimal mark?"
            )
        else:
            cells[line] = row[: len(header)]
    if comment_lines:
        logger.warning("%s: line %s starts with #, and is skipped as a comment.", path.name, ", ".join(comment_lines))
    return pd.DataFrame(list(cells.values()), index=list(cells), columns=header, dtype=str)


def _concatenate_worksheets(path: Path, tables: dict[str, pd.DataFrame], worksheet_column: str) -> pd.DataFrame:
    """Match the columns by name, in any case. A column that a worksheet lacks is empty in its rows."""
    spellings: dict[str, str] = {}
    renamed_tables = []
    for worksheet, table in tables.items():
        names = [
            spellings.setdefault(name.lower(), name) or f"column {number}"
            for number, name in enumerate(table.columns, 1)
        ]
        if repeated := [name for name in names if names.count(name) > 1 or name.lower() == worksheet_column]:
            raise InputError(f"Worksheet {worksheet} of {path.name} would have two columns {repeated[0]}. Rename one.")
        table = table.set_axis(names, axis=1).set_axis([f"{line} of worksheet {worksheet}" for line in table.index])
        renamed_tables.append(table.assign(**{worksheet_column: worksheet}))
    table = pd.concat(renamed_tables).fillna("")
    return table.loc[:, [not str(name).startswith("column ") or any(column) for name, column in table.items()]]


def _strip_cells(row: list[str]) -> list[str]:
    return [cell.strip("\ufeff").strip() for cell in row]
