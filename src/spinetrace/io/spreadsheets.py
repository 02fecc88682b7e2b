"""Writes tables that are safe to open in a spreadsheet: text stays text, and numbers stay numbers."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from spinetrace.core.errors import InputError

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_GENOTYPE = re.compile(r"[+-]+|[+-]/[\w+\-/ ;,.]*")  # no spreadsheet can read these as a formula
_MAX_ROW_COUNT = 1_048_575  # Excel's limit, less the header
_MAX_COLUMN_COUNT = 16_384


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write a CSV file. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe.

    Parameters
    ----------
    table : pd.DataFrame
        Written without its index.
    path : Path
        Overwritten unconditionally.
    """
    text_columns = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    escaped_table = table.copy()
    for name in text_columns:
        escaped_table[name] = table[name].map({text: _escape_cell(text) for text in table[name].dropna().unique()})
    escaped_table.rename(columns=_escape_cell).to_csv(path, index=False, lineterminator="\n")


def check_workbook_size(tables: Mapping[str, pd.DataFrame]) -> None:
    """Raise InputError if a table exceeds Excel's row or column limit.

    Parameters
    ----------
    tables : Mapping[str, pd.DataFrame]
        Tables by worksheet name.
    """
    for name, table in tables.items():
        if len(table) > _MAX_ROW_COUNT or table.shape[1] > _MAX_COLUMN_COUNT:
            raise InputError(f"The table {name} is too large for a workbook. Export it as CSV alone.")


def write_workbook(tables: Mapping[str, pd.DataFrame], path: Path) -> None:
    """Write an .xlsx file, in which text is never a formula and missing values are empty cells.

    Parameters
    ----------
    tables : Mapping[str, pd.DataFrame]
        Tables by worksheet name.
    path : Path
        Overwritten unconditionally.
    """
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    from spinetrace.io.workbook_buffer import WorkbookBuffer

    workbook = WorkbookBuffer()

    def convert_cell(sheet: Any, value: Any) -> Any:
        if not isinstance(value, str):
            return None if pd.isna(value) else value
        text = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("", value))
        text.data_type = "s"
        return text

    check_workbook_size(tables)
    for name, table in tables.items():
        with workbook.open_sheet(name) as sheet:
            for row in [tuple(table.columns), *table.itertuples(index=False)]:
                sheet.append([convert_cell(sheet, value) for value in row])
    path.write_bytes(workbook.to_bytes())


def unescape_cell(value: Any) -> Any:
    """Remove the apostrophe that `write_table` may have added.

    Parameters
    ----------
    value : Any
        A cell of a CSV file. Any other value is returned unchanged.
    """
    return value[1:] if isinstance(value, str) and _escape_cell(value[1:]) == value else value


def _escape_cell(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    is_formula = isinstance(value, str) and _FORMULA.match(value)
    return f"'{value}" if is_formula and not (_NUMBER.fullmatch(value) or _GENOTYPE.fullmatch(value)) else value
