"""A plot widget that renders in a worker thread, because matplotlib takes tenths of a second."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from qtpy.QtCore import QPointF, Qt, Signal
from qtpy.QtGui import QImage, QPainter
from qtpy.QtWidgets import QFileDialog, QSizePolicy, QWidget

from spinetrace.core.numerics.compiled import Array
from spinetrace.io.figure_files import save_figure
from spinetrace.plotting.figures import FIGURE_FORMATS, FigureSpecification
from spinetrace.ui.background import create_single_shot_timer
from spinetrace.ui.workspace import Workspace

_DPI = 80
_HIT_RADIUS_PX = 10  # maximum distance from a click to a curve, in screen pixels
_HIT_SAMPLES_PER_SEGMENT = 8  # interpolated points between consecutive vertices, for hit testing


@dataclass(frozen=True)
class Rendering:
    """A rasterized figure.

    Attributes
    ----------
    image : QImage
        The figure, at the screen's device pixel ratio.
    curves : list[tuple[int, Array]]
        For each curve, its spine number and its (n, 2) XY vertices in widget coordinates.
    """

    image: QImage
    curves: list[tuple[int, Array]]


class PlotView(QWidget):
    """Displays a figure, and emits `curve_clicked` when a spine's curve is clicked.

    Parameters
    ----------
    workspace : Workspace
        Supplies the background executor and the status line.
    """

    curve_clicked = Signal(int, object)
    """A spine, and the index of the point on its curve, or None if it has only one."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace
        self._build_figure: Callable[[], FigureSpecification] | None = None
        self._is_rendering = False
        self._is_outdated = False
        self._clear_count = 0
        self._render_timer = create_single_shot_timer(self, self._start_rendering)
        self.rendering: Rendering | None = None
        self.setMinimumHeight(260)
        self.setMaximumHeight(420)
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Expanding)

    def show_plot(self, build_figure: Callable[[], FigureSpecification] | None) -> None:
        """Replace the plot.

        Parameters
        ----------
        build_figure : Callable[[], FigureSpecification] | None
            Called in a worker thread, and only while the widget is visible. None clears the plot.
        """
        self._build_figure = build_figure
        if build_figure is None:
            self.rendering = None
            self._clear_count += 1
            self.update()
        self._invalidate_rendering(0)

    def show_save_dialog(self, default_path: Path) -> None:
        """Ask for a file name, and save the plot.

        Parameters
        ----------
        default_path : Path
            Initial path in the dialog.
        """
        name_filters = ";;".join(f"*.{extension}" for extension in FIGURE_FORMATS)
        file_name, selected_filter = QFileDialog.getSaveFileName(self, "Save the plot", str(default_path), name_filters)
        if file_name:
            self.save_plot(Path(file_name if Path(file_name).suffix else file_name + selected_filter[1:]))

    def save_plot(self, path: Path) -> None:
        """Save the plot in a worker thread. Does nothing if there is no plot.

        Parameters
        ----------
        path : Path
            Output file. Its suffix selects the format.
        """
        if build_figure := self._build_figure:
            show_status = self._workspace.notifier.show_status
            self._workspace.background.submit(
                lambda: save_figure(build_figure(), path), lambda _: show_status(f"Saved {path.name}.")
            )

    def showEvent(self, event: Any) -> None:  # noqa: N802
        """Render a plot that changed while the widget was hidden."""
        self._render_timer.start(0)

    def resizeEvent(self, event: Any) -> None:  # noqa: N802
        """Render again once the size has been constant for 50 ms."""
        self._invalidate_rendering(50)

    def paintEvent(self, event: Any) -> None:  # noqa: N802
        """Paint the latest rendering."""
        if self.rendering:
            QPainter(self).drawImage(QPointF(), self.rendering.image)

    def mousePressEvent(self, event: Any) -> None:  # noqa: N802
        """Emit `curve_clicked` for the nearest curve within `_HIT_RADIUS_PX` of a left click."""
        hits = []
        click = event.position()
        for spine, points in self.rendering.curves if self.rendering else ():
            sample_indices = np.arange(_HIT_SAMPLES_PER_SEGMENT * (len(points) - 1) + 1) / _HIT_SAMPLES_PER_SEGMENT
            x, y = (np.interp(sample_indices, np.arange(len(points)), coordinates) for coordinates in points.T)
            distances_px = np.nan_to_num(np.hypot(x - click.x(), y - click.y()), nan=np.inf)
            hits.append(
                (distances_px.min(), spine, round(sample_indices[distances_px.argmin()]) if len(points) > 1 else None)
            )
        if event.button() == Qt.MouseButton.LeftButton and hits:
            distance_px, spine, point_index = min(hits)
            if distance_px <= _HIT_RADIUS_PX:
                self.curve_clicked.emit(spine, point_index)

    def _invalidate_rendering(self, delay_ms: int) -> None:
        self._is_outdated = True
        self._render_timer.start(delay_ms)

    def _start_rendering(self) -> None:
        if self._build_figure and self._is_outdated and self.isVisible() and not self._is_rendering:
            self._is_rendering = True
            self._is_outdated = False
            task = partial(_render_figure, self._build_figure, self.width(), self.height(), self.devicePixelRatioF())
            self._workspace.background.submit(
                task, partial(self._store_rendering, self._clear_count), self._finish_rendering
            )

    def _store_rendering(self, clear_count: int, rendering: Rendering) -> None:
        # A rendering from before the last clear may be of another series, whose times a blind review must not show.
        if clear_count == self._clear_count:
            self.rendering = rendering

    def _finish_rendering(self) -> None:
        self._is_rendering = False
        with suppress(RuntimeError):  # the dock has been closed
            self.update()
            self._start_rendering()


def _render_figure(
    build_figure: Callable[[], FigureSpecification], width: int, height: int, device_pixel_ratio: float
) -> Rendering:
    """Rasterize a figure at `width` by `height` screen pixels. Lines whose gid is a number are spine curves."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    specification = build_figure()
    # A figure that is too large for the widget is scaled down. Otherwise only its layout changes.
    dpi = min(_DPI, width / (0.9 * specification.size_inches[0]), height / (0.9 * specification.size_inches[1]))
    with replace(specification, size_inches=(width / dpi, height / dpi)).open_figure(
        dpi * device_pixel_ratio
    ) as figure:
        rgba_buffer, (buffer_width, buffer_height) = FigureCanvasAgg(figure).print_to_buffer()  # type: ignore[no-untyped-call]
        curves = [
            (
                int(gid),
                (line.get_transform().transform(line.get_xydata()) * [1, -1] + [0, buffer_height]) / device_pixel_ratio,
            )
            for axes in figure.axes
            for line in axes.lines
            if (gid := line.get_gid() or "").isdigit()
        ]
    image = QImage(rgba_buffer, buffer_width, buffer_height, QImage.Format.Format_RGBA8888).copy()
    image.setDevicePixelRatio(device_pixel_ratio)
    return Rendering(image, curves)
