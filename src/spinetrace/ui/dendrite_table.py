"""Widgets of the Dendrites page: the table with a row for each branch, and the legend of the spines' colours."""

from typing import Any, cast

import pandas as pd
from qtpy.QtCore import QRect, Qt, Signal
from qtpy.QtGui import QColor, QLinearGradient, QPainter
from qtpy.QtWidgets import QAbstractItemView, QHeaderView, QTableWidget, QTableWidgetItem, QWidget

from spinetrace.plotting.dendrite_scene import get_branch_colour
from spinetrace.plotting.spine_colours import CLASS_COLOURS, SpineColouring

# By column of the dendrites table: the header, its tooltip, and the format of a value.
_COLUMN_STYLES = {
    "branch": ("Branch", "The branch's number, as in the image", "d"),
    "length": ("Length\nµm", "The branch's length, in 3D for a stack", ".1f"),
    "spines": ("Spines", "The spines that are present and counted", ".0f"),
    "density": ("Density\nper µm", "Spines per µm", ".2f"),
    "protruding_density": (
        "Lateral\nper µm",
        "Spines per µm that stand out sideways, by the minimum protrusion",
        ".2f",
    ),
    **{f"{name}_fraction": (name.capitalize(), f"The share of {name} spines", ".0%") for name in CLASS_COLOURS},
    "median_volume_um3": ("Volume\nµm³", "The median absolute volume", ".3f"),
    "median_volume": ("Relative\nvolume", "The median relative volume, in µm² of shaft", ".3f"),
    "median_length": ("Spine\nµm", "The median length of a spine, seen from above", ".2f"),
    "median_length_3d": ("Spine 3D\nµm", "The median length of a spine in 3D", ".2f"),
    "median_neck_length": ("Neck\nµm", "The median length of a neck", ".2f"),
    "tree": ("Tree", "The connected tree that the branch belongs to", "d"),
}
_ROW_HEIGHT_PX = 22
_LEGEND_HEIGHT_PX = 18
_LEGEND_GAP_PX = 5
_SWATCH_SIDE_PX = 10


class DendriteTable(QTableWidget):
    """A read-only view of one frame's rows of the dendrites table."""

    branch_clicked = Signal(int)

    def __init__(self) -> None:
        super().__init__()
        self._branch_numbers: list[int] = []
        self.setEditTriggers(QAbstractItemView.EditTrigger.NoEditTriggers)
        self.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.setSelectionMode(QAbstractItemView.SelectionMode.SingleSelection)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setToolTip("A row for each branch, in the displayed frame. Click one to find it in the image.")
        row_header = cast(QHeaderView, self.verticalHeader())
        row_header.hide()
        row_header.setDefaultSectionSize(_ROW_HEIGHT_PX)
        cast(QHeaderView, self.horizontalHeader()).setHighlightSections(False)
        self.cellClicked.connect(lambda row, _: self.branch_clicked.emit(self._branch_numbers[row]))

    def set_rows(self, rows: pd.DataFrame, selected_branch: int | None) -> None:
        """Replace the contents.

        Parameters
        ----------
        rows : DataFrame
            Of the dendrites table, in one frame.
        selected_branch : int or None
            The number of the branch whose row is selected.
        """
        names = [name for name in _COLUMN_STYLES if name in rows]
        self._branch_numbers = rows.branch.tolist() if len(rows) else []
        self.setRowCount(0)
        self.setRowCount(len(rows))
        self.setColumnCount(len(names))
        for column, name in enumerate(names):
            title, tooltip, value_format = _COLUMN_STYLES[name]
            header = QTableWidgetItem(title)
            header.setToolTip(tooltip)
            self.setHorizontalHeaderItem(column, header)
            for row, value in enumerate(rows[name].tolist()):
                cell = QTableWidgetItem("" if pd.isna(value) else format(value, value_format))
                cell.setTextAlignment(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter)
                if name == "branch":
                    cell.setData(Qt.ItemDataRole.DecorationRole, QColor.fromRgbF(*get_branch_colour(value)))
                self.setItem(row, column, cell)
        self.resizeColumnsToContents()
        if selected_branch is not None and selected_branch in self._branch_numbers:
            self.selectRow(self._branch_numbers.index(selected_branch))


class ColourLegend(QWidget):
    """One line with a colour bar between its limits, or with a swatch for each category that fits."""

    def __init__(self) -> None:
        super().__init__()
        self.colouring = SpineColouring({})
        self.setFixedHeight(_LEGEND_HEIGHT_PX)

    def set_colouring(self, colouring: SpineColouring) -> None:
        """Show the legend of `colouring`."""
        self.colouring = colouring
        self.setToolTip(f"{', '.join(colouring.legend)}. Dark grey spines have no value." if colouring.legend else "")
        self.update()

    def paintEvent(self, event: Any) -> None:  # noqa: N802
        """Paint the legend."""
        painter = QPainter(self)
        if self.colouring.gradient:
            self._paint_colour_bar(painter)
        else:
            self._paint_swatches(painter)

    def _paint_colour_bar(self, painter: QPainter) -> None:
        low_text, high_text = self.colouring.legend
        painter.drawText(self.rect(), Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter, low_text)
        painter.drawText(self.rect(), Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter, high_text)
        left, right = (self.fontMetrics().horizontalAdvance(text) + _LEGEND_GAP_PX for text in (low_text, high_text))
        bar = self.rect().adjusted(left, 3, -right, -3)
        gradient = QLinearGradient(bar.left(), 0, bar.right(), 0)
        for index, colour in enumerate(self.colouring.gradient):
            gradient.setColorAt(index / (len(self.colouring.gradient) - 1), QColor.fromRgbF(*colour))
        painter.fillRect(bar, gradient)

    def _paint_swatches(self, painter: QPainter) -> None:
        left = 0
        top = (self.height() - _SWATCH_SIDE_PX) // 2
        for text, colour in self.colouring.legend.items():
            painter.fillRect(QRect(left, top, _SWATCH_SIDE_PX, _SWATCH_SIDE_PX), QColor.fromRgbF(*colour))
            left += _SWATCH_SIDE_PX + _LEGEND_GAP_PX
            painter.drawText(self.rect().adjusted(left, 0, 0, 0), Qt.AlignmentFlag.AlignVCenter, text)
            left += self.fontMetrics().horizontalAdvance(text) + 2 * _LEGEND_GAP_PX
