"""Builds an .xlsx file in memory.

openpyxl writes each worksheet to a temporary file. On a full disk, that raises errors of its XML library, and prints
tracebacks when its generators are finalized.
"""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from openpyxl import Workbook
from openpyxl.worksheet._writer import WorksheetWriter
from openpyxl.writer.excel import ExcelWriter


class WorkbookBuffer:
    """A write-only workbook whose worksheets are compressed into a buffer as their rows are appended."""

    def __init__(self) -> None:
        self._workbook = Workbook(write_only=True)
        self._buffer = io.BytesIO()
        self._archive = zipfile.ZipFile(self._buffer, "w", zipfile.ZIP_DEFLATED)

    @contextmanager
    def open_sheet(self, title: str) -> Iterator[Any]:
        """Yield a new write-only worksheet. Only one may be open at a time.

        Parameters
        ----------
        title : str
            Name on the worksheet's tab.
        """
        sheet: Any = self._workbook.create_sheet(title)
        with self._archive.open(f"xl/worksheets/sheet{len(self._workbook.worksheets)}.xml", "w") as member:
            sheet._writer = WorksheetWriter(sheet, member)
            sheet._writer.write_top()
            yield sheet
            sheet.close()

    def to_bytes(self) -> bytes:
        """Finish the workbook and return the contents of its file."""
        _StreamedExcelWriter(self._workbook, self._archive).save()
        return self._buffer.getvalue()


class _StreamedExcelWriter(ExcelWriter):
    """Writes the remaining members of a workbook whose worksheets are already in the archive."""

    def write_worksheet(self, ws: Any) -> None:
        """Register a worksheet whose XML is already in the archive."""
        ws._rels = ws._writer._rels
        self.manifest.append(ws)
