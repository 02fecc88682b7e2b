"""An editable table of text with spreadsheet behaviour."""

from typing import Any

import pandas as pd
from qtpy.QtCore import Qt
from qtpy.QtGui import QKeySequence
from qtpy.QtWidgets import QApplication, QTableWidget, QTableWidgetItem

from spinetrace.study.sheet import FILE_KEYWORDS, get_option_keyword


class SheetTable(QTableWidget):
    """Editor of a study's sheet. Typing fills all selected cells of a column, and tab-separated text is pasted."""

    def __init__(self) -> None:
        super().__init__()
        self.setToolTip("What you type goes into every selected cell. Ctrl-V pastes from a spreadsheet.")
        self.setTextElideMode(Qt.TextElideMode.ElideLeft)  # the end of a path identifies it
        self.setWordWrap(False)
        self.setHorizontalScrollMode(QTableWidget.ScrollMode.ScrollPerPixel)

    @property
    def sheet(self) -> pd.DataFrame:
        """The cells as strings, with the headers as column names. Assigning replaces the contents."""
        columns = range(self.columnCount())
        headers = [item.text() for column in columns if (item := self.horizontalHeaderItem(column))]
        rows = [[self._get_cell_text(row, column) for column in columns] for row in range(self.rowCount())]
        return pd.DataFrame(rows, columns=headers, dtype=str)

    @sheet.setter
    def sheet(self, table: pd.DataFrame) -> None:
        self.setRowCount(len(table))
        self.setColumnCount(table.shape[1])
        self.setHorizontalHeaderLabels(list(table.columns))
        for row, texts in enumerate(table.astype(str).fillna("").itertuples(index=False)):
            for column, text in enumerate(texts):
                self.setItem(row, column, QTableWidgetItem(text))
        for column, header in enumerate(table.columns):
            header_width = self.fontMetrics().horizontalAdvance(header) + 16
            self.setColumnWidth(column, 130 if get_option_keyword(header) in FILE_KEYWORDS else max(header_width, 52))

    def remove_selected_rows(self) -> None:
        """Remove each row that has a selected cell."""
        for row in sorted({index.row() for index in self.selectedIndexes()}, reverse=True):
            self.removeRow(row)

    def commitData(self, editor: Any) -> None:  # noqa: N802
        """Copy the text of `editor` to all selected cells in the current column."""
        super().commitData(editor)
        self._fill_selection(editor.text())

    def keyPressEvent(self, event: Any) -> None:  # noqa: N802
        """Handle paste and delete. No key propagates to napari."""
        if event.matches(QKeySequence.StandardKey.Paste) and (clipboard := QApplication.clipboard()):
            self._paste_cells([line.split("\t") for line in clipboard.text().splitlines()])
        elif event.key() in (Qt.Key.Key_Delete, Qt.Key.Key_Backspace):
            self._fill_selection("")
        else:
            super().keyPressEvent(event)
        event.accept()  # otherwise napari handles the key as a shortcut

    def _get_cell_text(self, row: int, column: int) -> str:
        return item.text() if (item := self.item(row, column)) else ""

    def _fill_selection(self, text: str) -> None:
        """Set the selected cells of the current column only, since a click on a row header also selects the image."""
        for index in self.selectedIndexes():
            if index.column() == self.currentColumn():
                self.model().setData(index, text)  # type: ignore[union-attr]

    def _paste_cells(self, pasted_rows: list[list[str]]) -> None:
        """Fill the selection with a single value, or paste a block at its top left, adding rows as needed."""
        if len(pasted_rows) == 1 and len(pasted_rows[0]) == 1:
            self._fill_selection(pasted_rows[0][0])
        elif selected_indexes := self.selectedIndexes():
            first_row, first_column = (
                min(index.row() for index in selected_indexes),
                min(index.column() for index in selected_indexes),
            )
            self.setRowCount(max(self.rowCount(), first_row + len(pasted_rows)))
            for row, texts in enumerate(pasted_rows, first_row):
                for column, text in enumerate(texts[: self.columnCount() - first_column], first_column):
                    self.setItem(row, column, QTableWidgetItem(text))
