"""A list with one row per spine: its volume over time, and thumbnails of its outlines."""

import html
import time
from functools import lru_cache
from typing import Any

import numpy as np
from qtpy.QtCore import QModelIndex, QPointF, QRect, QRectF, QSize, Qt, Signal
from qtpy.QtGui import QColor, QImage, QMouseEvent, QPainter, QPen, QPolygonF
from qtpy.QtWidgets import QListWidget, QListWidgetItem, QStyledItemDelegate, QStyleOptionViewItem, QToolTip

from spinetrace.core.image.segmentation import Segmentation
from spinetrace.core.image.series import Series
from spinetrace.core.measure.volumes import compute_pooled_volumes
from spinetrace.core.tracking.confidence import REVIEW_CONFIDENCE_THRESHOLD
from spinetrace.plotting.overlays import get_spine_colour, render_spine_crop
from spinetrace.ui.background import create_single_shot_timer
from spinetrace.ui.workspace import Workspace

# Sizes are in screen pixels.
_MIN_ROW_HEIGHT = 34
_MAX_ROW_HEIGHT = 64
_MIN_VISIBLE_ROW_COUNT = 8
_SUMMARY_WIDTH = 104  # of the title and the curve, left of the thumbnails
_CURVE_WIDTH = _SUMMARY_WIDTH - 5
_TITLE_HEIGHT = 14
_FONT_SIZE = 11
_FRAME_FONT_SIZE = 9
_RENDER_BUDGET_SECONDS = 0.02  # time that one repaint may spend on new thumbnails
_REPAINT_DELAY_MS = 10  # until the remaining thumbnails are rendered
_BUSY_REPAINT_DELAY_MS = 700  # the same during tracking, which painting slows
_MAX_CACHED_THUMBNAILS = 2000
_UNCERTAIN_COLOUR = QColor("#e8833a")
_CHECKED_COLOUR = QColor("#3fa66a")
_DEFAULT_COLOUR = QColor("#808890")
_SPINE_ROLE = Qt.ItemDataRole.UserRole


class Filmstrips(QListWidget):
    """List widget that paints a title, a volume curve and a strip of thumbnails for each spine.

    Parameters
    ----------
    workspace : Workspace
        Supplies the project and the selection.
    """

    frame_clicked = Signal(int, int)
    """Emitted with the spine number and the frame index."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self.workspace = workspace
        self._get_max_projection = lru_cache(16)(Series.compute_max_projection)
        self._thumbnail_cache: dict[tuple[int, int], tuple[Segmentation, QImage]] = {}
        self._render_budget_seconds = 0.0
        self._followed_spine: int | None = None
        self._repaint_timer = create_single_shot_timer(self, self.repaint_rows)
        self.setItemDelegate(_RowDelegate(self))
        self.setUniformItemSizes(True)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setVerticalScrollMode(QListWidget.ScrollMode.ScrollPerPixel)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setToolTip(
            "Each row has a spine's lowest confidence, its volume over time, and its outlines. The least confident "
            "spine is first. Orange: doubtful. Green: checked. Click to go there."
        )

    @property
    def spines(self) -> list[int]:
        """Spine numbers in display order."""
        return [item.data(_SPINE_ROLE) for row in range(self.count()) if (item := self.item(row))]

    @property
    def row_height(self) -> int:
        """The height of a row and the pitch of its thumbnails, in screen pixels. Eight rows fit if they can."""
        height = self.maximumViewportSize().height() // _MIN_VISIBLE_ROW_COUNT
        return min(max(height, _MIN_ROW_HEIGHT), _MAX_ROW_HEIGHT)

    def get_thumbnail_rectangle(self, column: int) -> QRect:
        """Return the bounds of the thumbnail in `column`, relative to its row."""
        return QRect(_SUMMARY_WIDTH + column * self.row_height, 1, self.row_height - 2, self.row_height - 2)

    def resizeEvent(self, event: Any) -> None:  # noqa: N802
        """Fit the rows to the new height."""
        super().resizeEvent(event)
        self.scheduleDelayedItemsLayout()

    def set_spines(self, spines: list[int]) -> None:
        """Replace the rows if they differ, and scroll to the selected spine.

        Parameters
        ----------
        spines : list[int]
            Spine numbers in display order.
        """
        if spines != self.spines:
            scroll_bar = self.verticalScrollBar()
            scroll_position = scroll_bar.value() if scroll_bar else 0
            self.clear()
            for spine in spines:
                QListWidgetItem(self).setData(_SPINE_ROLE, spine)
            if scroll_bar:
                scroll_bar.setValue(scroll_position)
            self._followed_spine = None
            self.follow_selection()

    def scroll_to_spine(self, spine: int) -> None:
        """Scroll to the row of `spine`, if it is listed."""
        if spine in self.spines:
            self.scrollToItem(self.item(self.spines.index(spine)))

    def follow_selection(self) -> None:
        """Scroll to the selected spine only if the selection has changed, so that the user can scroll away."""
        spine = self.workspace.navigation.selected_spine
        if spine != self._followed_spine and spine and self.isVisible():
            self._followed_spine = spine
            self.scroll_to_spine(spine)

    def showEvent(self, event: Any) -> None:  # noqa: N802
        """Scroll to a selection that changed while the list was hidden."""
        super().showEvent(event)
        self.follow_selection()

    def repaint_rows(self) -> None:
        """Schedule a repaint of the visible rows."""
        if viewport := self.viewport():
            viewport.update()

    def get_segmentations(self, spine: int) -> list[Segmentation | None]:
        """Return the segmentation of `spine` in each frame, or None where it is not tracked."""
        project = self.workspace.document.require_project()
        return [project.state.segmentations.get((spine, frame)) for frame in range(len(project.series))]

    def get_visible_frames(self, spine: int, width: int) -> range:
        """Return the frames whose thumbnails fit in a row.

        Parameters
        ----------
        spine : int
            Spine number.
        width : int
            Width of the row, in screen pixels.

        Returns
        -------
        range
            Centred on the displayed frame for the selected spine, and on the least confident frame for others.
        """
        confidences = [segmentation.confidence if segmentation else 1 for segmentation in self.get_segmentations(spine)]
        navigation = self.workspace.navigation
        centre_frame = navigation.frame if spine == navigation.selected_spine else int(np.argmin(confidences))
        frame_count = min(max((width - _SUMMARY_WIDTH) // self.row_height, 1), len(confidences))
        first_frame = min(max(centre_frame - frame_count // 2, 0), len(confidences) - frame_count)
        return range(first_frame, first_frame + frame_count)

    def get_thumbnail(self, spine: int, frame: int, segmentation: Segmentation) -> QImage | None:
        """Return a cached thumbnail, rendering it if the repaint's time budget allows.

        Parameters
        ----------
        spine, frame
            Spine number and frame index, which are the cache key.
        segmentation : Segmentation
            The current segmentation. A thumbnail of any other object is stale.

        Returns
        -------
        QImage | None
            If the budget is exhausted, the stale thumbnail or None; another repaint is then scheduled.
        """
        cached_segmentation, thumbnail = self._thumbnail_cache.get((spine, frame), (None, None))
        side_px = round((self.row_height - 2) * self.devicePixelRatioF())  # rescaling would blur the outline
        if cached_segmentation is segmentation and thumbnail and thumbnail.width() == side_px:
            return thumbnail
        if self._render_budget_seconds <= 0:
            self._repaint_timer.start(_BUSY_REPAINT_DELAY_MS if self.workspace.runner.is_running else _REPAINT_DELAY_MS)
            return thumbnail
        start_time = time.perf_counter()
        series = self.workspace.document.require_project().series
        image = render_spine_crop(
            series,
            self._get_max_projection(series, frame, segmentation.depth and segmentation.depth.slices),
            spine,
            segmentation,
            side_px,
        )
        thumbnail = QImage(image.tobytes(), *image.size, 3 * image.width, QImage.Format.Format_RGB888).copy()
        if len(self._thumbnail_cache) > _MAX_CACHED_THUMBNAILS:
            self._thumbnail_cache.clear()
        self._thumbnail_cache[spine, frame] = segmentation, thumbnail
        self._render_budget_seconds -= time.perf_counter() - start_time
        return thumbnail

    def paintEvent(self, event: Any) -> None:  # noqa: N802
        """Start the rendering time budget, and paint the rows."""
        self._render_budget_seconds = _RENDER_BUDGET_SECONDS
        super().paintEvent(event)

    def mousePressEvent(self, event: QMouseEvent | None) -> None:  # noqa: N802
        """Emit `frame_clicked` for the thumbnail or the point of the curve under the cursor."""
        if event and (item := self.itemAt(event.position().toPoint())):
            spine = item.data(_SPINE_ROLE)
            rectangle = self.visualItemRect(item)
            offset = event.position().toPoint() - rectangle.topLeft()
            frames = self.get_visible_frames(spine, rectangle.width())
            if offset.x() >= _SUMMARY_WIDTH:
                frame = frames[min((offset.x() - _SUMMARY_WIDTH) // self.row_height, len(frames) - 1)]
            elif offset.y() >= _TITLE_HEIGHT:
                frame_count = len(self.get_segmentations(spine))
                frame = min(offset.x() * frame_count // _CURVE_WIDTH, frame_count - 1)
            else:
                frame = frames[len(frames) // 2]
            self.frame_clicked.emit(spine, frame)


class _RowDelegate(QStyledItemDelegate):
    """Paints one spine's row."""

    def __init__(self, view: Filmstrips) -> None:
        super().__init__(view)
        self._view = view
        self._get_volumes = lru_cache(32)(compute_pooled_volumes)

    def sizeHint(self, option: QStyleOptionViewItem, index: QModelIndex) -> QSize:  # noqa: N802
        """Return the minimum width and the height of a row."""
        return QSize(_SUMMARY_WIDTH, self._view.row_height)

    def paint(self, painter: QPainter | None, option: QStyleOptionViewItem, index: QModelIndex) -> None:
        """Paint the title, the volume curve and the thumbnails of the spine at `index`."""
        view = self._view
        spine = index.data(_SPINE_ROLE)
        rectangle = option.rect
        if painter is None or view.workspace.document.project is None:
            return
        segmentations = view.get_segmentations(spine)
        is_selected = spine == view.workspace.navigation.selected_spine
        text_colour = option.palette.text().color()
        painter.save()
        painter.translate(rectangle.topLeft())
        if is_selected:
            painter.fillRect(0, 0, rectangle.width(), rectangle.height(), QColor(128, 128, 128, 60))
        painter.fillRect(1, 4, 7, 7, QColor.fromRgbF(*get_spine_colour(spine)))
        painter.setPen(text_colour)
        font = painter.font()
        font.setPixelSize(_FONT_SIZE)
        painter.setFont(font)
        title_rectangle = QRect(11, 0, _CURVE_WIDTH - 11, _TITLE_HEIGHT)
        painter.drawText(title_rectangle, Qt.AlignmentFlag.AlignLeft, str(spine))
        painter.drawText(title_rectangle, Qt.AlignmentFlag.AlignRight, self._format_status(spine, segmentations))
        self._paint_curve(painter, segmentations, text_colour, view.workspace.navigation.frame if is_selected else None)
        font.setPixelSize(_FRAME_FONT_SIZE)
        painter.setFont(font)
        for column, frame in enumerate(view.get_visible_frames(spine, rectangle.width())):
            segmentation = segmentations[frame]
            thumbnail_rectangle = view.get_thumbnail_rectangle(column)
            if segmentation and (thumbnail := view.get_thumbnail(spine, frame, segmentation)):
                painter.drawImage(thumbnail_rectangle, thumbnail)
                painter.fillRect(painter.boundingRect(thumbnail_rectangle, 0, f"{frame} "), QColor(0, 0, 0, 170))
            painter.setPen(QColor("white") if segmentation else text_colour)
            painter.drawText(thumbnail_rectangle.adjusted(2, 0, 0, 0), 0, str(frame))
            painter.setPen(
                QPen(
                    _get_status_colour(segmentation),
                    3 if is_selected and frame == view.workspace.navigation.frame else 1,
                )
            )
            painter.drawRect(thumbnail_rectangle)
        painter.restore()

    def helpEvent(self, event: Any, view: Any, option: QStyleOptionViewItem, index: QModelIndex) -> bool:  # noqa: N802
        """Show the reason for an exclusion as the row's tooltip."""
        project = self._view.workspace.document.project
        if project and (reason := project.state.exclusions.get(index.data(_SPINE_ROLE))):
            QToolTip.showText(event.globalPos(), f"<p>Excluded: {html.escape(reason)}</p>", view)
            return True
        return super().helpEvent(event, view, option, index)

    def _format_status(self, spine: int, segmentations: list[Segmentation | None]) -> str:
        """Return the lowest confidence of the spine's unchecked frames, or why it has none."""
        if spine in self._view.workspace.document.require_project().state.exclusions:
            return "excluded"
        unchecked_confidences = [
            segmentation.confidence for segmentation in segmentations if segmentation and not segmentation.is_checked
        ]
        if not unchecked_confidences:
            return "checked" if all(segmentations) else "untracked"
        return f"≥ {min(unchecked_confidences):.2f}"

    def _paint_curve(
        self,
        painter: QPainter,
        segmentations: list[Segmentation | None],
        text_colour: QColor,
        current_frame: int | None,
    ) -> None:
        """Paint volume against frame, on an axis from zero, above a bar coloured by each frame's review status."""
        frame_width = _CURVE_WIDTH / len(segmentations)
        curve_height = self._view.row_height - _TITLE_HEIGHT
        baseline_y = self._view.row_height - 6
        for frame, segmentation in enumerate(segmentations):
            if segmentation:
                painter.fillRect(
                    QRectF(frame * frame_width, baseline_y + 1, max(frame_width - 1, 1), 3),
                    _get_status_colour(segmentation),
                )
        if current_frame is not None:
            painter.fillRect(
                QRectF(current_frame * frame_width, _TITLE_HEIGHT, max(frame_width - 1, 1), curve_height - 5),
                QColor(128, 128, 128, 110),
            )
        volumes = self._get_volumes(tuple(segmentations)).volume_px
        measured_frames = np.flatnonzero(np.isfinite(volumes))
        if len(measured_frames):
            y_positions = baseline_y - (curve_height - 8) * volumes / (volumes[measured_frames].max() or 1)
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.setPen(QPen(text_colour, 1.3))
            for consecutive_frames in np.split(measured_frames, np.flatnonzero(np.diff(measured_frames) > 1) + 1):
                painter.drawPolyline(
                    QPolygonF(
                        [QPointF((frame + 0.5) * frame_width, y_positions[frame]) for frame in consecutive_frames]
                    )
                )
            painter.setRenderHint(QPainter.RenderHint.Antialiasing, False)


def _get_status_colour(segmentation: Segmentation | None) -> QColor:
    if segmentation and segmentation.is_checked:
        return _CHECKED_COLOUR
    return (
        _UNCERTAIN_COLOUR if segmentation and segmentation.confidence < REVIEW_CONFIDENCE_THRESHOLD else _DEFAULT_COLOUR
    )
