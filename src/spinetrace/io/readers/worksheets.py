"""The rows of an Excel workbook as text, as Excel displays them."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

_DIGITS_FORMAT = re.compile(r"(0+)(?:\.(0+))?")


def read_worksheets(path: Path) -> Iterator[tuple[str, Iterator[tuple[int, list[str]]]]]:
    """Yield each worksheet's name, and an iterator over its row numbers (from 1) and rows.

    Parameters
    ----------
    path : Path
        An .xlsx file. A merged range's text is repeated in all of its cells.
    """
    import openpyxl  # slow to import

    for worksheet in openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True):
        yield worksheet.title, _iterate_rows(worksheet)


def _iterate_rows(worksheet: Any) -> Iterator[tuple[int, list[str]]]:
    """Yield the numbered rows, with the text of each merged range copied to the cells that it spans."""
    worksheet.reset_dimensions()
    ranges = sorted(_read_merged_ranges(worksheet), key=lambda bounds: -bounds[1])
    open_ranges: list[tuple[int, int, int, str]] = []
    for line, cells in enumerate(worksheet.iter_rows(), 1):
        row = [_format_cell(cell) for cell in cells]
        while ranges and ranges[-1][1] <= line:
            left, _, right, bottom = ranges.pop()
            open_ranges.append((left, right, bottom, "".join(row[left - 1 : left])))
        open_ranges = [cell_range for cell_range in open_ranges if line <= cell_range[2] and cell_range[3]]
        # A row that contains only the continuation of a merged range stays blank.
        for left, right, _, text in open_ranges if any(row) else ():
            row += [""] * (right - len(row))
            row[left - 1 : right] = [text] * (right - left + 1)
        yield line, row


def _read_merged_ranges(worksheet: Any) -> list[Any]:
    """Return (left, top, right, bottom), from 1. openpyxl lists them only after creating an object for each cell."""
    from openpyxl.utils import range_boundaries

    with worksheet._get_source() as source:
        elements = (element for _, element in iterparse(source))
        return [range_boundaries(element.attrib["ref"]) for element in elements if element.tag.endswith("}mergeCell")]


def _format_cell(cell: Any) -> str:
    """Keep the zeros that a number format displays, as in the identifiers 007 and 3.10, but never round."""
    if type(cell.value) in (int, float) and (digits := _DIGITS_FORMAT.fullmatch(cell.number_format)):
        text = f"{cell.value:0{len(digits[0])}.{len(digits[2] or '')}f}"
        if float(text) == cell.value:
            return text
    return "" if cell.value is None else str(cell.value)
