"""Side-by-side panels of the imaging sessions, with a common centre, zoom and slice range."""

import math
from typing import Any, NamedTuple

import numpy as np
from qtpy.QtCore import QPointF, QRectF, Qt, Signal
from qtpy.QtGui import QColor, QImage, QPainter, QPen, QPolygonF

from spinetrace.core.image.grid import MICRON
from spinetrace.core.image.segmentation import Seed
from spinetrace.core.numerics.compiled import Array
from spinetrace.ui.days import marker_styles
from spinetrace.ui.days.key_handling import KeyHandlingWidget
from spinetrace.ui.days.marker_layout import MarkedSpine, Marker, get_marker_rectangle, lay_out_markers, paint_marker
from spinetrace.ui.days.view_model import DaysOverview, DaysViewModel, DisplayProjection

MAX_PANEL_COUNT = 8
# In this module, the suffix _px means screen pixels and _grid means pixels of the template grid.
_PANEL_GAP_PX = 3
_MARKER_RADIUS_GRID = 0.55 * MICRON
_MIN_HIT_RADIUS_PX = 9
_ZOOM_LIMITS = (0.05, 20.0)  # screen pixels per grid pixel
_HEADER_HEIGHT_PX = 16  # above each panel, for the title and the scale bar
_FONT_SIZE_PX = 11
_SINGLE_LINE_ZOOM_RATIO = 0.75  # one row or column keeps consecutive days adjacent, so it is preferred to this ratio


class PanelClick(NamedTuple):
    """A mouse click in a panel.

    Attributes
    ----------
    seed : Seed
        Frame and image position of the click.
    spine : int | None
        Number of the spine whose head or marker was hit, or None. Present spines take priority.
    is_present : bool
        Whether that spine is present in the clicked frame.
    gesture : str
        "plain", "shift" or "double".
    """

    seed: Seed
    spine: int | None
    is_present: bool
    gesture: str


class _PanelLayout(NamedTuple):
    """The markers of one panel, the inputs for which they were placed, and the count of those omitted."""

    overview: DaysOverview
    projection: DisplayProjection
    view: tuple[Any, ...]
    markers: list[Marker]
    hidden_count: int


class DayPanels(KeyHandlingWidget):
    """Widget that paints one panel per frame, and emits `clicked` with a `PanelClick`.

    Parameters
    ----------
    view_model : DaysViewModel
        Supplies the overview and the projections.

    Attributes
    ----------
    titles
        Title of each frame of the series.
    slice_range
        First and last template slice to project, or None for the full stack.
    """

    clicked = Signal(object)
    depth_scrolled = Signal(int)
    """Emitted with a signed number of slices."""

    def __init__(self, view_model: DaysViewModel) -> None:
        super().__init__()
        self._view_model = view_model
        self.titles: list[str] = []
        self.selected_spine: int | None = None
        self.selected_frame = 0
        self.highlighted_seeds: list[Seed] = []
        """Positions to circle: the first endpoint of a dendritic segment."""
        self.slice_range: tuple[float, float] | None = None
        self.gamma = 1.2
        self.are_markers_visible = True
        self._centre_grid = np.zeros(2)
        self._extent_grid = np.ones(2)
        self._zoom = 1.0
        self._column_count = 1
        self._first_frame = 0
        self._painted_projections: dict[int, DisplayProjection] = {}
        self._layouts: dict[int, _PanelLayout] = {}
        self._drag_origin: QPointF | None = None
        self._is_dragging = False
        view_model.projections_ready.connect(self.update)

    @property
    def visible_frames(self) -> range:
        """Frames that have a panel: at most `MAX_PANEL_COUNT`, scrolled to include the selected frame."""
        panel_count = min(len(self.titles), MAX_PANEL_COUNT)
        first_frame = min(self._first_frame, self.selected_frame)
        first_frame = max(first_frame, self.selected_frame - panel_count + 1)
        self._first_frame = min(first_frame, len(self.titles) - panel_count)
        return range(self._first_frame, self._first_frame + panel_count)

    def fit_view(self, centre_grid: Array, extent_grid: Array) -> None:
        """Show a region in every panel, choosing the panel layout that allows the largest zoom.

        Parameters
        ----------
        centre_grid : Array
            (2,) YX centre of the region on the template, in grid pixels.
        extent_grid : Array
            (2,) height and width of the region, in grid pixels.
        """
        self._centre_grid = centre_grid
        self._extent_grid = extent_grid
        panel_count = max(len(self.visible_frames), 1)
        zooms = {
            column_count: min(
                (self.height() / math.ceil(panel_count / column_count) - _HEADER_HEIGHT_PX) / extent_grid[0],
                self.width() / column_count / extent_grid[1],
            )
            for column_count in range(1, panel_count + 1)
        }
        self._column_count = max(
            zooms,
            key=lambda column_count: (
                zooms[column_count] / (_SINGLE_LINE_ZOOM_RATIO if column_count in (1, panel_count) else 1)
            ),
        )
        self._zoom = float(np.clip(zooms[self._column_count], *_ZOOM_LIMITS))
        self.update()

    def get_panel_rectangle(self, frame: int) -> QRectF:
        """Return the bounds of the image of `frame`, below its header, in screen pixels relative to this widget."""
        row, column = divmod(frame - self.visible_frames[0], self._column_count)
        width = self.width() / self._column_count
        height = self.height() / math.ceil(len(self.visible_frames) / self._column_count)
        return QRectF(column * width, row * height, width, height).adjusted(
            0, _HEADER_HEIGHT_PX, -_PANEL_GAP_PX, -_PANEL_GAP_PX
        )

    def convert_to_screen(self, frame: int, positions_grid: Array) -> Array:
        """Convert template positions to widget coordinates.

        Parameters
        ----------
        frame : int
            Index of the frame whose panel to use.
        positions_grid : Array
            (..., 2) YX on the template, in grid pixels.

        Returns
        -------
        Array
            (..., 2) XY, in screen pixels.
        """
        panel_centre = self.get_panel_rectangle(frame).center()
        return np.asarray(
            ((positions_grid - self._centre_grid) * self._zoom)[..., ::-1] + [panel_centre.x(), panel_centre.y()]
        )

    def get_markers(self, frame: int) -> list[Marker]:
        """Return the markers of the panel of `frame`, as last painted."""
        return self._layouts[frame].markers if self.are_markers_visible and frame in self._layouts else []

    def resizeEvent(self, event: Any) -> None:  # noqa: N802
        """Fit the same region to the new size."""
        self.fit_view(self._centre_grid, self._extent_grid)

    def wheelEvent(self, event: Any) -> None:  # noqa: N802
        """Zoom about the cursor, or emit `depth_scrolled` if a modifier key is down."""
        wheel_steps = (event.angleDelta().y() or event.angleDelta().x()) / 120
        if event.modifiers():
            self.depth_scrolled.emit(int(np.sign(wheel_steps)))
        elif (frame := self._find_frame_at(event.position())) is not None:
            cursor_grid = self._convert_to_template(frame, event.position())
            zoom = float(np.clip(self._zoom * 1.25**wheel_steps, *_ZOOM_LIMITS))
            self._centre_grid = cursor_grid + (self._centre_grid - cursor_grid) * self._zoom / zoom
            self._extent_grid = self._extent_grid * self._zoom / zoom
            self._zoom = zoom
            self.update()

    def mousePressEvent(self, event: Any) -> None:  # noqa: N802
        """Record the start of a click or a drag."""
        self._drag_origin = event.position()
        self._is_dragging = False

    def mouseMoveEvent(self, event: Any) -> None:  # noqa: N802
        """Pan all panels once the cursor has moved more than 4 screen pixels."""
        if self._drag_origin is not None:
            displacement = event.position() - self._drag_origin
            if self._is_dragging or displacement.manhattanLength() > 4:
                self._centre_grid = self._centre_grid - np.array([displacement.y(), displacement.x()]) / self._zoom
                self._drag_origin = event.position()
                self._is_dragging = True
                self.update()

    def mouseReleaseEvent(self, event: Any) -> None:  # noqa: N802
        """Emit a plain or shift click, unless the mouse was dragged."""
        if self._drag_origin is not None and not self._is_dragging:
            self._emit_click(
                event.position(), "shift" if event.modifiers() & Qt.KeyboardModifier.ShiftModifier else "plain"
            )
        self._drag_origin = None
        self._is_dragging = False
        self.update()

    def mouseDoubleClickEvent(self, event: Any) -> None:  # noqa: N802
        """Emit a double click."""
        self._emit_click(event.position(), "double")

    def paintEvent(self, event: Any) -> None:  # noqa: N802
        """Paint the visible panels, or the reason why there is no overview."""
        overview = self._view_model.overview
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), QColor("#1b1e23"))
            painter.setRenderHints(QPainter.RenderHint.Antialiasing | QPainter.RenderHint.SmoothPixmapTransform)
            self._painted_projections = {}
            if overview is None:
                painter.setPen(QColor("white"))
                painter.drawText(
                    self.rect(),
                    Qt.AlignmentFlag.AlignCenter | Qt.TextFlag.TextWordWrap,
                    self._view_model.unavailable_reason,
                )
                return
            slices_by_frame = {
                frame: overview.registered_days.select_slices(frame, self._centre_grid, self.slice_range)
                for frame in self.visible_frames
            }
            self._painted_projections = self._view_model.get_projections(slices_by_frame)
            font = painter.font()
            font.setPixelSize(_FONT_SIZE_PX)
            painter.setFont(font)
            for frame in self.visible_frames:
                painter.setClipRect(self.get_panel_rectangle(frame))
                self._paint_projection(painter, frame)
                if self.are_markers_visible:
                    self._paint_lines(painter, overview, frame)
                    self._paint_markers(painter, overview, frame)
                self._paint_decorations(painter, overview, frame)

    def _paint_projection(self, painter: QPainter, frame: int) -> None:
        """Paint the part of the projection that is in view, with gamma correction."""
        painter.fillRect(self.get_panel_rectangle(frame), QColor("black"))
        if projection := self._painted_projections.get(frame):
            half_extent_grid = max(self.width(), self.height()) / self._zoom / 2 + 2
            start, stop = (
                np.clip(self._centre_grid + offset, 0, projection.grey_levels.shape).astype(int)
                for offset in (-half_extent_grid, half_extent_grid)
            )
            gamma_table = (255 * np.linspace(0, 1, 256) ** self.gamma).astype(np.uint8)
            grey_levels = gamma_table[projection.grey_levels[start[0] : stop[0], start[1] : stop[1]]]
            image = QImage(
                grey_levels.tobytes(),
                grey_levels.shape[1],
                grey_levels.shape[0],
                grey_levels.shape[1],
                QImage.Format.Format_Grayscale8,
            )
            corners = (QPointF(*self.convert_to_screen(frame, corner - 0.5)) for corner in (start, stop))
            painter.drawImage(QRectF(*corners), image.convertToFormat(QImage.Format.Format_RGB32))

    def _paint_lines(self, painter: QPainter, overview: DaysOverview, frame: int) -> None:
        """Paint the centre lines of the dendritic segments, and circles around `highlighted_seeds`."""
        for segment in overview.table.result.stretches.values():
            points = [QPointF(*point) for point in self.convert_to_screen(frame, segment.centre_line_grid).tolist()]
            painter.setPen(QPen(QColor("#cc79a7"), 1.5))
            painter.drawPolyline(QPolygonF([*points[::4], points[-1]]))
            for endpoint in (points[0], points[-1]):
                painter.drawEllipse(endpoint, 3, 3)
        for seed in self.highlighted_seeds:
            centre = QPointF(
                *self.convert_to_screen(frame, overview.registered_days.map_to_template(seed.frame, [seed])[0, 1:])
            )
            painter.setPen(
                QPen(
                    marker_styles.REVIEW_COLOUR,
                    2,
                    Qt.PenStyle.SolidLine if seed.frame == frame else Qt.PenStyle.DotLine,
                )
            )
            painter.drawEllipse(centre, self._marker_radius_px, self._marker_radius_px)

    def _paint_markers(self, painter: QPainter, overview: DaysOverview, frame: int) -> None:
        """Paint the spine markers. They are placed again when the view has changed, except during a drag."""
        projection = self._painted_projections.get(frame)
        if projection is None:
            self._layouts.pop(frame, None)
            return
        rectangle = self.get_panel_rectangle(frame)
        view = *self._centre_grid, self._zoom, rectangle, self.selected_spine, self.slice_range
        layout = self._layouts.get(frame)
        if (
            layout is None
            or layout.overview is not overview
            or layout.projection is not projection
            or (layout.view != view and not self._is_dragging)
        ):
            rows = self._locate_visible_markers(overview, frame)
            spines = [MarkedSpine.from_table(overview.table, row, frame, self.selected_spine) for row in rows]
            corners = rectangle.topLeft(), rectangle.bottomRight()
            bounds_grid = np.array([self._convert_to_template(frame, corner) for corner in corners])
            markers = lay_out_markers(spines, projection.foreground, bounds_grid, self._zoom, painter.fontMetrics())
            self._layouts[frame] = _PanelLayout(overview, projection, view, markers, len(spines) - len(markers))
        for marker in reversed(self.get_markers(frame)):
            paint_marker(painter, marker, self.convert_to_screen(frame, marker.points_grid), self._zoom)

    def _paint_decorations(self, painter: QPainter, overview: DaysOverview, frame: int) -> None:
        """Paint the title and the scale bar in the header, and the selection border."""
        rectangle = self.get_panel_rectangle(frame)
        header = QRectF(rectangle.left(), rectangle.top() - _HEADER_HEIGHT_PX, rectangle.width(), _HEADER_HEIGHT_PX)
        painter.setClipRect(header)
        title = self.titles[frame]
        if not overview.registered_days.is_aligned(frame):
            title += ": not registered"
        if self.are_markers_visible and (layout := self._layouts.get(frame)) and layout.hidden_count:
            title += f"  ({layout.hidden_count} hidden)"
        painter.setPen(QColor("white"))
        title_width_px = header.width()
        if frame == self.visible_frames[-1]:
            max_length_px = min(90, header.width() / 4)
            scale_length_um = max(
                length_um
                for length_um in (0.1, 1, 2, 5, 10, 20, 50)
                if length_um < 1 or length_um * MICRON * self._zoom < max_length_px
            )
            length_px = scale_length_um * MICRON * self._zoom
            painter.fillRect(
                QRectF(header.right() - 4 - length_px, header.center().y() - 1, length_px, 3), QColor("white")
            )
            scale_text = f"{scale_length_um:g} µm"
            alignment = Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter
            painter.drawText(header.adjusted(0, 0, -8 - length_px, 0), alignment, scale_text)
            title_width_px -= length_px + painter.fontMetrics().horizontalAdvance(scale_text) + 12
        title = painter.fontMetrics().elidedText(f" {title}", Qt.TextElideMode.ElideRight, int(title_width_px))
        painter.drawText(header, Qt.AlignmentFlag.AlignVCenter, title)
        painter.setClipRect(rectangle)
        if frame == self.selected_frame:
            painter.setPen(QPen(QColor("white"), 5))
            painter.drawRect(rectangle)

    @property
    def _marker_radius_px(self) -> float:
        return max(_MARKER_RADIUS_GRID * self._zoom, 3)

    def _locate_visible_markers(self, overview: DaysOverview, frame: int) -> dict[int, list[float]]:
        """Return the XY screen position of each marker in view, by table row.

        An absent spine has a marker only in frames adjacent to one where it is not absent, or if it is selected.
        """
        table = overview.table
        rectangle = self.get_panel_rectangle(frame)
        z = table.positions_grid[:, frame, 0]
        points = self.convert_to_screen(frame, table.positions_grid[:, frame, 1:])
        x, y = points.T
        is_visible = (table.states[:, max(frame - 1, 0) : frame + 2] != "absent").any(1)
        if self.slice_range:
            is_visible &= (z > self.slice_range[0] - 0.5) & (z < self.slice_range[1] + 0.5)
        is_visible |= np.equal(table.spines, self.selected_spine or 0)
        is_visible &= (
            (x > rectangle.left()) & (x < rectangle.right()) & (y > rectangle.top()) & (y < rectangle.bottom())
        )
        return dict(zip(np.flatnonzero(is_visible).tolist(), points[is_visible].tolist(), strict=True))

    def _find_frame_at(self, point: QPointF) -> int | None:
        return next(
            (frame for frame in self._painted_projections if self.get_panel_rectangle(frame).contains(point)), None
        )

    def _convert_to_template(self, frame: int, point: QPointF) -> Array:
        """Return the YX template position, in grid pixels, of the screen `point` in the panel of `frame`."""
        offset = point - self.get_panel_rectangle(frame).center()
        return np.asarray(self._centre_grid + np.array([offset.y(), offset.x()]) / self._zoom)

    def _emit_click(self, point: QPointF, gesture: str) -> None:
        """Hit-test the heads and their markers at the screen `point`, and emit `clicked`."""
        overview = self._view_model.overview
        frame = self._find_frame_at(point)
        if overview is None or frame is None:
            return
        markers = self._locate_visible_markers(overview, frame)
        table = overview.table
        distances_px = {row: math.dist(centre, (point.x(), point.y())) for row, centre in markers.items()}
        hit_rows = [
            row
            for row in sorted(distances_px, key=distances_px.__getitem__)
            if distances_px[row] < max(self._marker_radius_px, _MIN_HIT_RADIUS_PX)
        ]
        for marker in self.get_markers(frame):
            box = get_marker_rectangle(marker, self.convert_to_screen(frame, marker.points_grid[0]))
            if box.contains(point) and marker.target.spine in table.spines and gesture != "double":
                # The click stands for one on the head.
                hit_rows = [table.spines.index(marker.target.spine)]
                point = QPointF(*self.convert_to_screen(frame, marker.target.head_grid))
                break
        present_rows = [row for row in hit_rows if table.states[row, frame] == "present"]
        position_grid = self._convert_to_template(frame, point)
        seed = overview.registered_days.create_seed_at(
            frame, position_grid, self._painted_projections[frame].projection
        )
        spine = table.spines[(present_rows or hit_rows)[0]] if hit_rows else None
        self.clicked.emit(PanelClick(seed, spine, bool(present_rows), gesture))
