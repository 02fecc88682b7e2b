"""The day panels with their controls. They replace napari's canvas while the Days page is open."""

from typing import Any

import numpy as np
from qtpy.QtCore import QEvent, Qt
from qtpy.QtWidgets import QDockWidget, QLabel, QMainWindow, QSlider, QStackedWidget, QWidget
from superqt import QRangeSlider

from spinetrace.core.image.grid import MICRON
from spinetrace.core.numerics.compiled import Array
from spinetrace.ui.days import marker_styles
from spinetrace.ui.days.panels import DayPanels
from spinetrace.ui.days.scoring_view import ScoringView
from spinetrace.ui.days.view_model import DaysViewModel
from spinetrace.ui.pages.page import Page
from spinetrace.ui.workspace import Workspace

_ZOOMED_EXTENT_GRID = 9.0 * MICRON
_SLAB_MARGIN_UM = 2.0  # projected above and below a spine


class PanelContainer(Page):
    """`DayPanels` with controls for depth, brightness and markers, and a legend.

    Parameters
    ----------
    workspace : Workspace
        Supplies the project.
    view_model : DaysViewModel
        Supplies the overview and the projections.
    """

    def __init__(self, workspace: Workspace, view_model: DaysViewModel) -> None:
        super().__init__(workspace)
        self._view_model = view_model
        self.panels = DayPanels(view_model)
        self.scoring_view = ScoringView(view_model, self.panels)
        self._view_stack = QStackedWidget()
        self._hidden_docks: list[QWidget] = []
        self.overview_button = self.create_button(
            "Whole (W)", "Show the whole dendritic segment, or the whole field of view.", self.show_overview
        )
        self.depth_slider: Any = QRangeSlider(Qt.Orientation.Horizontal)  # type: ignore[no-untyped-call]
        self._depth_label = QLabel("Depth")
        self.depth_slider.setToolTip("The slices to project, followed across days. Shift and the wheel move them.")
        self.depth_slider.valueChanged.connect(self._apply_slice_range)
        self.brightness_slider = QSlider(Qt.Orientation.Horizontal)
        self.brightness_slider.setToolTip("Brightens dim spines, in the display only.")
        self.brightness_slider.setRange(-10, 10)
        self.brightness_slider.valueChanged.connect(self._apply_display_options)
        self.markers_checkbox = self.create_checkbox(
            "Markers (H)", "Hide them, to judge the image alone.", self._apply_display_options
        )
        self.markers_checkbox.setChecked(True)
        for slider in (self.depth_slider, self.brightness_slider):
            slider.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.add_row(
            self.overview_button,
            self._depth_label,
            self.depth_slider,
            QLabel("Brightness"),
            self.brightness_slider,
            self.markers_checkbox,
        )
        self._view_stack.addWidget(self.panels)
        self._view_stack.addWidget(self.scoring_view)
        self.main_layout.addWidget(self._view_stack, 1)
        self._legend = QLabel(marker_styles.format_legend())
        self._legend.setWordWrap(True)
        self.add_row(self._legend)
        self.scoring_view.depth_scrolled.connect(self.shift_slice_range)
        self.panels.depth_scrolled.connect(self.shift_slice_range)

    def select_view(self, *, is_scoring: bool) -> None:
        """Show `scoring_view` if `is_scoring`, and otherwise `panels`. The one that is shown takes the keys."""
        view = self.scoring_view if is_scoring else self.panels
        if view is not self._view_stack.currentWidget():
            self._legend.setVisible(not is_scoring)
            self._view_stack.setCurrentWidget(view)
            self.show_overview()
        view.setFocus()

    def cover_canvas(self, page: QWidget) -> None:
        """Replace napari's canvas with this widget, and hide the layer docks, which only act on the canvas.

        Parameters
        ----------
        page : QWidget
            A widget in napari's main window. The dock that contains it stays visible.
        """
        window = page
        while parent := window.parentWidget():
            window = parent
        if self.isVisible() or not isinstance(window, QMainWindow) or not (central_widget := window.centralWidget()):
            return
        layout = central_widget.layout()
        assert layout is not None
        layout.addWidget(self)
        self._hidden_docks = [
            dock
            for dock in _list_child_widgets(window)
            if isinstance(dock, QDockWidget)
            and window.dockWidgetArea(dock) == Qt.DockWidgetArea.LeftDockWidgetArea
            and not (dock.isHidden() or dock.isFloating() or dock.isAncestorOf(page))
        ]
        for widget in (*self._list_canvases(), *self._hidden_docks):
            widget.hide()
        window.installEventFilter(self)
        self.show()

    def uncover_canvas(self) -> None:
        """Hide this widget, and restore napari's canvas and docks."""
        self.hide()
        self._show_docks()
        for widget in self._list_canvases():
            widget.show()
            widget.setFocus()

    def eventFilter(self, watched: Any, event: Any) -> bool:  # noqa: N802
        """Restore the docks when the main window closes. No event is consumed."""
        if event.type() == QEvent.Type.Close:  # napari may persist the visibility of its docks
            self._show_docks()
        return False

    def show_overview(self, dendrite: int | None = None) -> None:
        """Fit the view and the slice range to dendritic segments, or to the field of view if there are none.

        Parameters
        ----------
        dendrite : int | None
            Number of the dendrite whose segment to show. None shows all segments.
        """
        if (overview := self._view_model.overview) is None:
            return
        registered_days = overview.registered_days
        segments = overview.table.result.stretches
        self.depth_slider.setRange(0, max(registered_days.series.slice_count - 1, 1))
        for widget in (self.depth_slider, self._depth_label):
            widget.setVisible(registered_days.series.is_stack)
        selected_segments = [segment for number, segment in segments.items() if dendrite in (None, number)]
        centre, extent, slice_range = registered_days.compute_view_bounds(selected_segments)
        first_slice, last_slice = slice_range or (0, self.depth_slider.maximum())
        self._set_slice_range(first_slice, last_slice, 0)
        self.panels.fit_view(centre, extent)
        self.scoring_view.reset_zoom()

    def zoom_to_position(self, position_grid: Array) -> None:
        """Centre all panels on a position, and project a thin slab around it.

        Parameters
        ----------
        position_grid : Array
            (3,) ZYX on the template: z in slices, y and x in grid pixels.
        """
        self._set_slice_range(position_grid[0], position_grid[0], _SLAB_MARGIN_UM)
        self.panels.fit_view(position_grid[1:], np.full(2, _ZOOMED_EXTENT_GRID))

    def shift_slice_range(self, slice_offset: int) -> None:
        """Move the projected slab. If the full stack is projected, narrow it to the central slab instead.

        Parameters
        ----------
        slice_offset : int
            Signed number of slices. Ignored if the slab would leave the stack.
        """
        first_slice, last_slice = self.depth_slider.value()
        if self.panels.slice_range is None:
            self._set_slice_range(last_slice / 2, last_slice / 2, _SLAB_MARGIN_UM)
        elif first_slice + slice_offset >= 0 and last_slice + slice_offset <= self.depth_slider.maximum():
            self.depth_slider.setValue((first_slice + slice_offset, last_slice + slice_offset))

    def _set_slice_range(self, first_slice: float, last_slice: float, margin_um: float) -> None:
        """Set the depth slider to the given slices plus `margin_um` on both sides, clipped to the stack."""
        if self.document.project:
            margin_slices = margin_um / self.document.project.series.z_step
            max_slice = self.depth_slider.maximum()
            top_slice = int(np.clip(round(first_slice - margin_slices), 0, max_slice - 1))
            bottom_slice = int(np.clip(round(last_slice + margin_slices), top_slice + 1, max_slice))
            self.depth_slider.setValue((top_slice, bottom_slice))

    def _apply_slice_range(self) -> None:
        first_slice, last_slice = self.depth_slider.value()
        self.panels.slice_range = (
            None if (first_slice, last_slice) == (0, self.depth_slider.maximum()) else (first_slice, last_slice)
        )
        self.panels.update()
        self.scoring_view.update()

    def _apply_display_options(self) -> None:
        self.panels.gamma = 1.2 * 2 ** (-self.brightness_slider.value() / 8)
        self.panels.are_markers_visible = self.markers_checkbox.isChecked()
        self.panels.update()
        self.scoring_view.update()

    def _list_canvases(self) -> list[QWidget]:
        """Return the sibling widgets in the central layout. Storing them would keep a closed viewer alive."""
        central_widget = self.parentWidget()
        if central_widget is None or (layout := central_widget.layout()) is None:
            return []
        return [
            child for child in _list_child_widgets(central_widget) if layout.indexOf(child) >= 0 and child is not self
        ]

    def _show_docks(self) -> None:
        while self._hidden_docks:
            self._hidden_docks.pop().show()


def _list_child_widgets(parent: QWidget) -> list[QWidget]:
    return [child for child in parent.children() if isinstance(child, QWidget)]
