"""Table with one row per spine and one column per imaging session, initially sorted along the dendrites."""

from functools import partial
from typing import Any

import numpy as np
from qtpy.QtCore import QAbstractTableModel, QModelIndex, Qt, Signal
from qtpy.QtGui import QColor, QPainter, QPen
from qtpy.QtWidgets import QHeaderView, QStyledItemDelegate, QStyleOptionViewItem, QTableView

from spinetrace.ui.days import marker_styles
from spinetrace.ui.days.view_model import DaysOverview

_LEADING_COLUMNS = ("Spine", "µm", "Open")
_Role = Qt.ItemDataRole
_INVALID_INDEX = QModelIndex()
_CONFIRMED_COLOUR = QColor(63, 166, 106, 80)


class SpinesModel(QAbstractTableModel):
    """Qt model of a `DaysOverview`. Spines that are not counted always sort last.

    Parameters
    ----------
    parent : QTableView
        The view that owns the model.

    Attributes
    ----------
    row_order
        For each displayed row, the row index in the overview's table.
    """

    def __init__(self, parent: QTableView) -> None:
        super().__init__(parent)
        self.overview: DaysOverview | None = None
        self.titles: list[str] = []
        self.row_order: list[int] = []
        self._sort_column = _LEADING_COLUMNS.index("µm")
        self._is_question = np.zeros((0, 0), bool)
        self._positions_um = np.zeros(0)

    def set_overview(self, overview: DaysOverview | None, titles: list[str]) -> None:
        """Reset the model, keeping the sort column.

        Parameters
        ----------
        overview : DaysOverview | None
            Data to display. None empties the table.
        titles : list[str]
            Title of each frame. Its last word is the column header.
        """
        self.beginResetModel()
        self.overview = overview
        self.titles = titles
        self.row_order = []
        if overview and (table := overview.table).spines:
            self._is_question = np.array(
                [[bool(questions.get(spine)) for questions in overview.open_spines] for spine in table.spines]
            )
            self._positions_um = table.get_column("position")[:, 0]
            sort_keys: list[tuple[Any, ...]] = [
                (table.spines,),
                (self._positions_um, table.get_column("dendrite")[:, 0]),
                (-self._is_question.sum(1),),
            ]
            is_uncounted = np.not_equal(table.uncounted_reasons, "")
            self.row_order = np.lexsort((*sort_keys[self._sort_column], is_uncounted)).tolist()
        self.endResetModel()

    def sort_by_column(self, column: int) -> None:
        """Sort the rows.

        Parameters
        ----------
        column : int
            0 for spine number, 1 for position along the dendrite, 2 for open questions. Others are ignored.
        """
        if column < len(_LEADING_COLUMNS):
            self._sort_column = column
            self.set_overview(self.overview, self.titles)

    def get_spine(self, index: QModelIndex) -> int:
        """Return the number of the spine in the row of `index`, which must be valid."""
        assert self.overview
        return self.overview.table.spines[self.row_order[index.row()]]

    def get_cell_index(self, spine: int | None, frame: int) -> QModelIndex:
        """Look up the cell of a spine in a frame.

        Parameters
        ----------
        spine : int | None
            Spine number.
        frame : int
            Frame index.

        Returns
        -------
        QModelIndex
            The cell's index. It is invalid if `spine` is not in the table.
        """
        spines = self.overview.table.spines if self.overview else []
        if spine is None or spine not in spines:
            return _INVALID_INDEX
        return self.index(self.row_order.index(spines.index(spine)), len(_LEADING_COLUMNS) + frame)

    def rowCount(self, parent: QModelIndex = _INVALID_INDEX) -> int:  # noqa: N802
        """Return the number of spines."""
        return len(self.row_order)

    def columnCount(self, parent: QModelIndex = _INVALID_INDEX) -> int:  # noqa: N802
        """Return the number of leading columns plus the number of frames."""
        return len(_LEADING_COLUMNS) + len(self.titles)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = _Role.DisplayRole) -> Any:  # noqa: N802
        """Return the header text of column `section`, or None for other orientations and roles."""
        if role != _Role.DisplayRole or orientation != Qt.Orientation.Horizontal:
            return None
        return [*_LEADING_COLUMNS, *(title.split()[-1] for title in self.titles)][section]

    def data(self, index: QModelIndex, role: int = _Role.DisplayRole) -> Any:
        """Return the text, a colour or the tooltip of a cell.

        Parameters
        ----------
        index : QModelIndex
            The cell.
        role : int
            Qt item data role.

        Returns
        -------
        Any
            The value for `role`, or None for Qt's default.
        """
        if self.overview is None:
            return None
        table = self.overview.table
        row = self.row_order[index.row()]
        frame = index.column() - len(_LEADING_COLUMNS)  # negative in the leading columns
        fate = "" if table.uncounted_reasons[row] else table.fates[row]
        state = table.states[row, max(frame, 0)]
        match role:
            case _Role.DisplayRole if frame < 0:
                position_text = f"{self._positions_um[row]:.1f}".replace("nan", "")
                question_text = str(self._is_question[row].sum() or "")
                return (str(table.spines[row]), position_text, question_text)[index.column()]
            case _Role.DisplayRole:
                return {"present": marker_styles.FATE_SYMBOLS[fate], "absent": "–", "unobservable": "?"}.get(state, "")
            case _Role.ForegroundRole if not fate or (frame >= 0 and state == "present"):
                return marker_styles.FATE_COLOURS[fate]
            case _Role.BackgroundRole if frame >= 0 and self._is_question[row, frame]:
                return QColor(*marker_styles.REVIEW_COLOUR.getRgb()[:3], 90)
            case _Role.BackgroundRole if frame >= 0 and table.is_fixed[row, frame]:
                return _CONFIRMED_COLOUR
            case _Role.ToolTipRole:
                description = f"not counted ({table.uncounted_reasons[row]})" if table.uncounted_reasons[row] else fate
                tooltip = f"Spine {table.spines[row]}: {description}"
                return f"{tooltip}. {self.titles[frame]}: {state}" if frame >= 0 else tooltip
        return None


class SpinesTable(QTableView):
    """View of a `SpinesModel`. It never takes keyboard focus, which stays with the panels."""

    cell_clicked = Signal(int, int)
    """Emitted with the spine number and the frame index, which is negative in the leading columns."""

    def __init__(self) -> None:
        super().__init__()
        self.table_model = SpinesModel(self)
        self.setModel(self.table_model)
        self.setItemDelegate(_CellDelegate(self))
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setSelectionMode(QTableView.SelectionMode.NoSelection)
        self.setToolTip("Orange: an open question. Green: checked. Click a cell to go there, or a heading to sort.")
        row_header = self.verticalHeader()
        column_header = self.horizontalHeader()
        assert row_header is not None
        assert column_header is not None
        row_header.hide()
        row_header.setMinimumSectionSize(18)
        row_header.setDefaultSectionSize(20)
        column_header.setStyleSheet("QHeaderView::section { padding: 1px }")
        column_header.setMinimumSectionSize(22)
        column_header.setSectionResizeMode(QHeaderView.ResizeMode.Stretch)
        self.table_model.modelReset.connect(partial(_fix_leading_column_widths, column_header))
        column_header.sectionClicked.connect(self.table_model.sort_by_column)
        self.clicked.connect(
            lambda index: self.cell_clicked.emit(
                self.table_model.get_spine(index), index.column() - len(_LEADING_COLUMNS)
            )
        )
        self.selected_cell: tuple[int | None, int] = None, 0

    def select_cell(self, spine: int | None, frame: int) -> None:
        """Highlight a cell and scroll to it, without emitting `cell_clicked`.

        Parameters
        ----------
        spine : int | None
            Spine number, or None to clear the selection.
        frame : int
            Frame index.
        """
        self.selected_cell = spine, frame
        self.scrollTo(self.table_model.get_cell_index(spine, frame))
        if viewport := self.viewport():
            viewport.update()


def _fix_leading_column_widths(header: QHeaderView) -> None:
    for column in range(len(_LEADING_COLUMNS)):
        header.setSectionResizeMode(column, QHeaderView.ResizeMode.Fixed)
        header.resizeSection(column, header.fontMetrics().horizontalAdvance(" Spine "))


class _CellDelegate(QStyledItemDelegate):
    """Paints cells with the model's colours, which napari's style sheet would override."""

    def __init__(self, view: SpinesTable) -> None:
        super().__init__(view)
        self._view = view

    def paint(self, painter: QPainter | None, option: QStyleOptionViewItem, index: QModelIndex) -> None:
        """Paint the background and the text of the cell at `index`, and a border if it is selected."""
        if painter is None:
            return
        spine, frame = self._view.selected_cell
        text_colour = option.palette.text().color()
        is_selected = self._view.table_model.get_spine(index) == spine
        if is_selected:
            painter.fillRect(option.rect, QColor(128, 128, 128, 70))
        if background_colour := index.data(_Role.BackgroundRole):
            painter.fillRect(option.rect, background_colour)
        colour = index.data(_Role.ForegroundRole)
        painter.setPen(colour.darker(100 if text_colour.lightness() > 128 else 150) if colour else text_colour)
        painter.drawText(option.rect, Qt.AlignmentFlag.AlignCenter, index.data())
        if is_selected and index.column() == len(_LEADING_COLUMNS) + frame:
            painter.setPen(QPen(text_colour, 2))
            painter.drawRect(option.rect.adjusted(1, 1, -1, -1))
