"""Divides the area of guided scoring among the cards of the spines and the images of the days. Units: screen pixels."""

import math

from qtpy.QtCore import QRectF

from spinetrace.core.numerics.compiled import Array

CAPTION_HEIGHT_PX = 18
GAP_PX = 2  # between the two days of one card
_CARD_GAP_PX = 8
_THUMBNAIL_SIDE_PX = 54  # for which room is reserved beside the images
_MAX_CARD_FRACTION = 0.5  # of the area, beside the images


def arrange_cards(area: QRectF, card_count: int, tile_count: int, max_side_px: float) -> list[QRectF]:
    """Return the bounds of the cards, row by row, in the grid that gives the largest tiles.

    Parameters
    ----------
    area : QRectF
        The available area.
    card_count : int
        The number of cards. Each has a caption above a row of square tiles.
    tile_count : int
        The number of tiles in a card.
    max_side_px : float
        The largest side of a tile.
    """

    def compute_side_px(column_count: int) -> float:
        width_px = (area.width() / column_count - _CARD_GAP_PX) / tile_count
        height_px = area.height() / math.ceil(card_count / column_count) - CAPTION_HEIGHT_PX - GAP_PX
        return max(min(width_px, height_px, max_side_px), 1)

    if not card_count:
        return []
    column_count = max(range(card_count, 0, -1), key=compute_side_px)
    side_px = compute_side_px(column_count)
    pitch_px = side_px * tile_count + _CARD_GAP_PX
    left_px = area.center().x() - (column_count * pitch_px - _CARD_GAP_PX) / 2
    return [
        QRectF(
            left_px + index % column_count * pitch_px,
            area.top() + index // column_count * (side_px + CAPTION_HEIGHT_PX + GAP_PX),
            side_px * tile_count,
            side_px + CAPTION_HEIGHT_PX,
        )
        for index in range(card_count)
    ]


def split_area(area: QRectF, extent_grid: Array, card_count: int, tile_count: int) -> tuple[list[QRectF], QRectF]:
    """Divide `area` so that the images of the days are as large as possible.

    Parameters
    ----------
    area : QRectF
        The available area.
    extent_grid : Array
        (2,) height and width of the region that each image shows.
    card_count : int
        The number of thumbnail cards to reserve room for.
    tile_count : int
        The number of days, which is that of the images and of the tiles in a card.

    Returns
    -------
    images : list[QRectF]
        The bounds of each day's image.
    cards : QRectF
        The remaining area, below or beside them.
    """
    card_width_px = _THUMBNAIL_SIDE_PX * tile_count + _CARD_GAP_PX
    card_height_px = _THUMBNAIL_SIDE_PX + CAPTION_HEIGHT_PX + GAP_PX
    row_count = math.ceil(card_count / max(area.width() // card_width_px, 1))
    column_count = math.ceil(card_count / max(area.height() // card_height_px, 1))
    height_px = min(row_count * card_height_px, _MAX_CARD_FRACTION * area.height())
    width_px = min(column_count * card_width_px, _MAX_CARD_FRACTION * area.width())
    splits = (
        (area.adjusted(0, 0, 0, -height_px), area.adjusted(0, area.height() - height_px, 0, 0)),
        (area.adjusted(0, 0, -width_px, 0), area.adjusted(area.width() - width_px, 0, 0, 0)),
    )
    layouts = [
        (split_rectangle(image_area, tile_count, is_vertical=is_vertical), card_area)
        for image_area, card_area in splits
        for is_vertical in (True, False)
    ]
    return max(layouts, key=lambda layout: compute_zoom(layout[0][0], extent_grid))


def split_rectangle(rectangle: QRectF, count: int, *, is_vertical: bool = False) -> list[QRectF]:
    """Divide `rectangle` into `count` equal ones with gaps, side by side or, if `is_vertical`, one above another."""
    width_px = rectangle.width() / (1 if is_vertical else count)
    height_px = rectangle.height() / (count if is_vertical else 1)
    first = QRectF(rectangle.left(), rectangle.top(), width_px - GAP_PX, height_px - GAP_PX)
    step_x, step_y = (0, height_px) if is_vertical else (width_px, 0)
    return [first.translated(index * step_x, index * step_y) for index in range(count)]


def compute_zoom(rectangle: QRectF, extent_grid: Array) -> float:
    """Return the screen pixels per grid pixel at which `extent_grid`, (2,) height and width, fits in `rectangle`."""
    return max(float(min(rectangle.height() / extent_grid[0], rectangle.width() / extent_grid[1])), 1e-3)
