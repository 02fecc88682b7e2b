"""Paints one step of guided scoring, and turns clicks on it into answers."""

from typing import Any, NamedTuple

import numpy as np
from qtpy.QtCore import QLineF, QPointF, QRectF, Qt, Signal
from qtpy.QtGui import QColor, QImage, QPainter, QPen

from spinetrace.analysis.scoring_step import ScoringStep, describe_answer, get_reference_seed
from spinetrace.core.image.grid import MICRON
from spinetrace.core.image.segmentation import Seed
from spinetrace.core.numerics.compiled import Array
from spinetrace.project.scoring_edits import Observation, SpineAnswer
from spinetrace.ui.days import marker_styles, scoring_layout
from spinetrace.ui.days.key_handling import KeyHandlingWidget
from spinetrace.ui.days.panels import DayPanels
from spinetrace.ui.days.view_model import CROP_RADIUS_GRID, CropKey, DaysViewModel, DisplayProjection

# In this module, the suffix _px means screen pixels and _grid means pixels of the template grid.
_THUMBNAIL_RADIUS_GRID = 2.0 * MICRON
_MAX_TILE_SIDES_PX = {"questions": 300, "day": 90}
_SPARE_CARD_COUNT = 4  # room for the spines that the user adds, so that the layout does not move
_TICK_RADII_GRID = (0.8 * MICRON, 1.15 * MICRON)  # clear of a large head
_RING_RADIUS_GRID = 0.65 * MICRON
_END_BAR_RADIUS_GRID = 2.0 * MICRON
_SEGMENT_COLOUR = QColor("#cc79a7")
_ZOOM_LIMITS = (1.0, 30.0)  # relative to the view of the whole segment
_FATES = {"stayed": "stable", "present": "stable", "new": "new", "lost": "lost", "two spines": "transient"}
_ANSWER_TEXTS = {"stayed": "same spine", "absent": "no spine", "present": "spine", "unobservable": "cannot tell"}
_QUESTION_TEXTS = {"link": " (it moved)", "": ""}


class Tile(NamedTuple):
    """One image on the screen.

    Attributes
    ----------
    rectangle : QRectF
        Its bounds, in screen pixels.
    frame : int
        The day that it shows.
    centre_grid : Array
        (2,) the template position at its centre.
    zoom : float
        Screen pixels per grid pixel.
    crop_key : CropKey or None
        The crop that it shows, or None for the image of the whole segment.
    spine : int or None
        The spine of its card, or None for the image of the whole segment.
    """

    rectangle: QRectF
    frame: int
    centre_grid: Array
    zoom: float
    crop_key: CropKey | None = None
    spine: int | None = None

    def convert_to_screen(self, position_grid: Array) -> QPointF:
        """Return the widget coordinates of the template position `position_grid`, (2,)."""
        y, x = (position_grid - self.centre_grid) * self.zoom
        return self.rectangle.center() + QPointF(x, y)

    def convert_to_template(self, point: QPointF) -> Array:
        """Return the template position, (2,), of the widget coordinates `point`."""
        offset = point - self.rectangle.center()
        return np.asarray(self.centre_grid + np.array([offset.y(), offset.x()]) / self.zoom)


class ScoringView(KeyHandlingWidget):
    """Widget with a card for each spine of a step. The step "day" also has the images of the whole segment.

    Parameters
    ----------
    view_model : DaysViewModel
        Supplies the crops and the projections.
    panels : DayPanels
        Supplies the titles of the days, and the depth, brightness and visibility of markers that the user chose.

    Attributes
    ----------
    step
        The step that is shown, or None while the next one is computed.
    hovered_spine
        The spine of the card under the cursor, or None.
    """

    clicked = Signal(object, object, bool)
    """Emitted with the `Seed` at the click, the card's spine or None for a day's image, and whether Shift was down."""
    depth_scrolled = Signal(int)
    """Emitted with a signed number of slices."""

    def __init__(self, view_model: DaysViewModel, panels: DayPanels) -> None:
        super().__init__()
        self._view_model = view_model
        self._panels = panels
        self.step: ScoringStep | None = None
        self.hovered_spine: int | None = None
        self._zoom_factor = 1.0
        self._offset_grid = np.zeros(2)
        self._drag_origin: QPointF | None = None
        self._is_dragging = False
        self.setMouseTracking(True)
        view_model.projections_ready.connect(self.update)

    def reset_zoom(self) -> None:
        """Show the whole segment in the images of the days."""
        self._zoom_factor = 1.0
        self._offset_grid = np.zeros(2)
        self.update()

    def list_tiles(self) -> list[Tile]:
        """Return the images of the days, if the step has them, and then the tiles of each card."""
        step = self.step
        overview = self._view_model.overview
        if step is None or overview is None:
            return []
        area = QRectF(self.rect())
        frames = range(max(step.frame - 1, 0), step.frame + 1)
        tiles = []
        card_count = len(step.spines)
        radius_grid: float = CROP_RADIUS_GRID
        if step.kind == "day":
            radius_grid = _THUMBNAIL_RADIUS_GRID
            centre_grid, extent_grid, _ = step.aligned.compute_view_bounds([*overview.table.result.stretches.values()])
            card_count = max(len(step.questions) + _SPARE_CARD_COUNT, card_count)
            rectangles, area = scoring_layout.split_area(area, extent_grid, card_count, len(frames))
            zoom = self._zoom_factor * scoring_layout.compute_zoom(rectangles[0], extent_grid)
            for rectangle, frame in zip(rectangles, frames, strict=True):
                tiles.append(Tile(rectangle, frame, centre_grid + self._offset_grid, zoom))
        answers = step.answers
        cards = scoring_layout.arrange_cards(area, card_count, len(frames), _MAX_TILE_SIDES_PX[step.kind])
        for spine, card in zip(step.spines, cards, strict=False):
            answer = step.suggestions.get(spine, answers[spine])  # a changed answer does not move its crops
            reference_grid = self._map_to_template(get_reference_seed(answer))
            rectangles = scoring_layout.split_rectangle(
                card.adjusted(0, scoring_layout.CAPTION_HEIGHT_PX, 0, 0), len(frames)
            )
            for rectangle, observation in zip(rectangles[::-1], (answer.current, answer.previous), strict=False):
                if observation:
                    frame = observation.seed.frame
                    is_present = observation.state == "present"
                    depth = self._map_to_template(observation.seed)[0] if is_present else reference_grid[0]
                    y, x = reference_grid[1:].round().tolist()
                    zoom = rectangle.width() / (2 * radius_grid)
                    tiles.append(Tile(rectangle, frame, np.array([y, x]), zoom, (frame, round(depth), y, x), spine))
        return tiles

    def has_all_images(self) -> bool:
        """Return whether every image of the step has been computed, so that the user can have seen it."""
        return all(self._get_images(self.list_tiles()))

    def paintEvent(self, event: Any) -> None:  # noqa: N802
        """Paint the tiles with their markers and captions."""
        tiles = self.list_tiles()
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), QColor("#1b1e23"))
            painter.setRenderHints(QPainter.RenderHint.Antialiasing | QPainter.RenderHint.SmoothPixmapTransform)
            if self.step is None:
                painter.setPen(QColor("white"))
                painter.drawText(self.rect(), Qt.AlignmentFlag.AlignCenter, "Applying your answers…")
                return
            answers = self.step.answers
            for tile, image in zip(tiles, self._get_images(tiles), strict=True):
                painter.setClipRect(tile.rectangle)
                painter.fillRect(tile.rectangle, QColor("black"))
                if image:
                    self._paint_image(painter, tile, image)
                if self._panels.are_markers_visible:
                    for answer in answers.values() if tile.spine is None else [answers[tile.spine]]:
                        self._paint_marker(painter, tile, answer)
                    if tile.spine is None:
                        self._paint_segment_ends(painter, tile)
                if tile.spine is None or self.step.kind == "questions":
                    self._paint_title(painter, tile, answers.get(tile.spine or 0))
                painter.setClipping(False)
                if tile.spine is not None and tile.frame == self.step.frame:
                    self._paint_caption(painter, tile, answers[tile.spine])

    def wheelEvent(self, event: Any) -> None:  # noqa: N802
        """Zoom the images of the days about the cursor, or emit `depth_scrolled` if a modifier key is down."""
        wheel_steps = (event.angleDelta().y() or event.angleDelta().x()) / 120
        if event.modifiers():
            self.depth_scrolled.emit(int(np.sign(wheel_steps)))
        elif (tile := self._find_tile_at(event.position())) and tile.spine is None:
            zoom_factor = float(np.clip(self._zoom_factor * 1.25**wheel_steps, *_ZOOM_LIMITS))
            cursor_offset_grid = tile.convert_to_template(event.position()) - tile.centre_grid
            self._offset_grid = self._offset_grid + cursor_offset_grid * (1 - self._zoom_factor / zoom_factor)
            self._zoom_factor = zoom_factor
            self.update()

    def mousePressEvent(self, event: Any) -> None:  # noqa: N802
        """Record the start of a click or a drag."""
        self._drag_origin = event.position() if event.button() == Qt.MouseButton.LeftButton else None
        self._is_dragging = False

    def mouseDoubleClickEvent(self, event: Any) -> None:  # noqa: N802
        """Ignore the second click, which would reverse the first."""
        self._drag_origin = None

    def mouseMoveEvent(self, event: Any) -> None:  # noqa: N802
        """Update `hovered_spine`, and pan the images of the days once a drag exceeds 4 screen pixels."""
        tile = self._find_tile_at(event.position())
        hovered_spine = tile.spine if tile else None
        if hovered_spine != self.hovered_spine:
            self.hovered_spine = hovered_spine
            self.update()
        if self._drag_origin is not None and tile and tile.spine is None:
            displacement = event.position() - self._drag_origin
            if self._is_dragging or displacement.manhattanLength() > 4:
                self._offset_grid = self._offset_grid - np.array([displacement.y(), displacement.x()]) / tile.zoom
                self._drag_origin = event.position()
                self._is_dragging = True
                self.update()

    def mouseReleaseEvent(self, event: Any) -> None:  # noqa: N802
        """Emit `clicked`, unless the mouse was dragged. The seed is in the brightest slice at the click."""
        is_click = self._drag_origin is not None and not self._is_dragging
        self._drag_origin = None
        tile = self._find_tile_at(event.position())
        if not (is_click and self.step and tile and (image := self._get_images([tile])[0])):
            return
        position_grid = tile.convert_to_template(event.position())
        if tile.crop_key:
            pixel = (position_grid - tile.centre_grid + CROP_RADIUS_GRID).round().clip(0, 2 * CROP_RADIUS_GRID)
            z_slices = float(image.projection.slice_indices[*pixel.astype(int)])
            seed = self.step.aligned.map_to_frame(tile.frame, position_grid, z_slices)
        else:
            seed = self.step.aligned.create_seed_at(tile.frame, position_grid, image.projection)
        self.clicked.emit(seed, tile.spine, bool(event.modifiers() & Qt.KeyboardModifier.ShiftModifier))

    def _find_tile_at(self, point: QPointF) -> Tile | None:
        return next((tile for tile in self.list_tiles() if tile.rectangle.contains(point)), None)

    def _map_to_template(self, seed: Seed) -> Array:
        """Return (3,): the template depth, y and x of `seed`."""
        assert self.step
        return np.asarray(self.step.aligned.map_to_template(seed.frame, [seed])[0])

    def _get_images(self, tiles: list[Tile]) -> list[DisplayProjection | None]:
        """Return the image of each tile, or None if it is still being computed."""
        if self.step is None:
            return []
        crops = self._view_model.get_crops([tile.crop_key for tile in tiles if tile.crop_key])
        slices_by_frame = {
            tile.frame: self.step.aligned.select_slices(tile.frame, tile.centre_grid, self._panels.slice_range)
            for tile in tiles
            if not tile.crop_key
        }
        projections = self._view_model.get_projections(slices_by_frame)
        return [crops.get(tile.crop_key) if tile.crop_key else projections.get(tile.frame) for tile in tiles]

    def _paint_image(self, painter: QPainter, tile: Tile, image: DisplayProjection) -> None:
        """Paint a crop or a projection, with gamma correction."""
        gamma_table = (255 * np.linspace(0, 1, 256) ** self._panels.gamma).astype(np.uint8)
        height, width = image.grey_levels.shape
        pixels = gamma_table[image.grey_levels].tobytes()
        qt_image = QImage(pixels, width, height, width, QImage.Format.Format_Grayscale8)
        origin_grid = (tile.centre_grid - CROP_RADIUS_GRID if tile.crop_key else np.zeros(2)) - 0.5
        bounds = QRectF(
            tile.convert_to_screen(origin_grid), tile.convert_to_screen(np.add(origin_grid, (height, width)))
        )
        painter.drawImage(bounds, qt_image.convertToFormat(QImage.Format.Format_RGB32))

    def _paint_marker(self, painter: QPainter, tile: Tile, answer: SpineAnswer) -> None:
        """Paint four ticks around the head on a card, or a ring in a day's image. They are dotted if it is absent."""
        assert self.step
        observation = _get_observation(answer, tile.frame)
        description = describe_answer(answer)
        is_counted = answer.spine not in self.step.uncounted_reasons
        is_present = observation is not None and observation.state == "present"
        is_event = is_counted and description in ("new", "lost")
        if observation is None or not (is_present or is_event or tile.spine is not None):
            return
        position_grid = self._map_to_template(observation.seed if is_present else get_reference_seed(answer))
        centre = tile.convert_to_screen(position_grid[1:])
        colour = marker_styles.FATE_COLOURS[_FATES.get(description, "") if is_counted else ""]
        is_emphasized = answer.spine == self.hovered_spine or self.step.kind == "questions"
        style = Qt.PenStyle.SolidLine if is_present else Qt.PenStyle.DotLine
        painter.setPen(QPen(colour, 2.5 if is_emphasized else 1.2, style))
        if tile.spine is None:
            painter.drawEllipse(centre, _RING_RADIUS_GRID * tile.zoom, _RING_RADIUS_GRID * tile.zoom)
            return
        for x, y in ((1, 0), (-1, 0), (0, 1), (0, -1)):
            inner, outer = (centre + QPointF(x, y) * radius_grid * tile.zoom for radius_grid in _TICK_RADII_GRID)
            painter.drawLine(QLineF(inner, outer))

    def _paint_segment_ends(self, painter: QPainter, tile: Tile) -> None:
        """Paint a bar across the shaft at each end of each dendritic segment."""
        assert self._view_model.overview
        painter.setPen(QPen(_SEGMENT_COLOUR, 2))
        for segment in self._view_model.overview.table.result.stretches.values():
            for line_grid in (segment.centre_line_grid, segment.centre_line_grid[::-1]):
                y, x = line_grid[: round(MICRON)][-1] - line_grid[0]
                normal_grid = np.array([x, -y]) * _END_BAR_RADIUS_GRID / max(np.hypot(y, x), 1)
                ends = (tile.convert_to_screen(line_grid[0] + sign * normal_grid) for sign in (-1, 1))
                painter.drawLine(QLineF(*ends))

    def _paint_title(self, painter: QPainter, tile: Tile, answer: SpineAnswer | None) -> None:
        """Paint the day, and on a card the spine's state on that day."""
        observation = _get_observation(answer, tile.frame) if answer else None
        state_text = f": {observation.state}" if observation else ""
        title = f" {self._panels.titles[tile.frame]}{state_text} "
        painter.fillRect(painter.boundingRect(tile.rectangle, 0, title), QColor(0, 0, 0, 170))
        painter.setPen(QColor("white"))
        painter.drawText(tile.rectangle, 0, title)

    def _paint_caption(self, painter: QPainter, tile: Tile, answer: SpineAnswer) -> None:
        """Paint a card's key, spine number and answer above it. `tile` is its last."""
        assert self.step
        description = describe_answer(answer)
        answer_text = _ANSWER_TEXTS.get(description, description)
        is_changed = answer != self.step.suggestions.get(answer.spine)
        number_text = str(answer.spine) if answer.spine in self.step.suggestions else "+"
        if self.step.kind == "questions":
            question = self.step.questions.get(answer.spine, "")
            reason = "" if is_changed or description in ("new", "lost") else _QUESTION_TEXTS.get(question, " (unsure)")
            text = f"[{self.step.spines.index(answer.spine) + 1}]  Spine {number_text}: {answer_text}{reason}"
        else:
            text = f"{number_text} {answer_text}" if description not in ("stayed", "present") else number_text
        left_px = tile.rectangle.left() - (tile.rectangle.width() + scoring_layout.GAP_PX) * bool(self.step.frame)
        card = QRectF(QPointF(left_px, tile.rectangle.top()), tile.rectangle.bottomRight())
        caption = QRectF(left_px, card.top(), card.width(), -scoring_layout.CAPTION_HEIGHT_PX).normalized()
        painter.setPen(QPen(marker_styles.FATE_COLOURS[_FATES.get(description, "")], 2))
        painter.drawText(caption, Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignBottom, text)
        if is_changed:
            painter.drawRect(card)


def _get_observation(answer: SpineAnswer, frame: int) -> Observation | None:
    observations = (answer.current, answer.previous)
    return next((observation for observation in observations if observation and observation.seed.frame == frame), None)
