"""Renders outlines over the image, as 8-bit RGB images for display."""

import colorsys
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from skimage.measure import find_contours

from spinetrace.analysis.results import Result
from spinetrace.core.image.segmentation import Seed, Segmentation
from spinetrace.core.image.series import Series
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.priors.masks import Comparison
from spinetrace.plotting.label_placement import LabelLayout, compute_foreground, place_labels

COLOUR_COUNT = 233
"""After this many spines, the colours repeat."""
_CROP_SIDE_UM = 3.6  # shows a spine with its neck and the adjacent shaft
DISPLAY_GAMMA = 0.6  # brightens dim necks
_FONT_SIZE_PX = 12  # this and the next two are in output pixels
_MAX_NUMBER_GAP_PX = 40
_TITLE_HEIGHT_PX = 20
_MAX_MOVIE_PIXELS = 300_000_000  # a GIF is assembled in memory


def get_spine_colour(spine: int) -> tuple[float, float, float]:
    """Return a spine's RGB colour, from 0 to 1, for the viewer and every export.

    Parameters
    ----------
    spine : int
        Spine number. Consecutive numbers differ in hue by the golden ratio, which keeps them distinct.
    """
    return colorsys.hsv_to_rgb((0.08 + 144 / COLOUR_COUNT * (spine - 1)) % 1, 0.62, 1.0)


def find_mask_contours(mask: Patch) -> list[Array]:
    """Return the closed contours of a mask, by marching squares.

    Parameters
    ----------
    mask : Patch
        Boolean patch.

    Returns
    -------
    list[ndarray]
        Each (point_count, 2) y and x, in image pixels.
    """
    return [
        contour + np.array([mask.top - 1, mask.left - 1]) for contour in find_contours(mask.pad_values(1).values, 0.5)
    ]


def compute_contrast_limits(frame: Array) -> tuple[float, float]:
    """Return the 5th and 99.8th percentiles of the intensity. The upper limit always exceeds the lower.

    Parameters
    ----------
    frame : ndarray
        Intensities of any shape. Non-finite values are ignored.
    """
    values = frame[np.isfinite(frame)].astype(np.float32)
    low, high = np.percentile(values, [5, 99.8]) if values.size else (0, 1)
    return float(low), float(high if high > low else low + 1)


def render_overlay(
    pixels: Patch,
    segmentations: Mapping[int, Segmentation],
    contrast_limits: tuple[float, float],
    zoom: float,
    show_numbers: bool = True,
) -> Image.Image:
    """Return an image with the outlines drawn over it. An inferred outline is dotted.

    Parameters
    ----------
    pixels : Patch
        The region of the image to show.
    segmentations : Mapping[int, Segmentation]
        By spine number.
    contrast_limits : tuple[float, float]
        Intensities that map to black and to white.
    zoom : float
        Output pixels per image pixel.
    show_numbers : bool
        Whether to label each outline with its spine number.
    """
    low, high = contrast_limits
    intensity = np.nan_to_num(pixels.values.astype(np.float32))
    grey = np.clip((intensity - low) / (high - low), 0, 1)
    size = max(round(grey.shape[1] * zoom), 1), max(round(grey.shape[0] * zoom), 1)
    image = (
        Image.fromarray((255 * grey**DISPLAY_GAMMA).astype(np.uint8))
        .resize(size, Image.Resampling.BILINEAR)
        .convert("RGB")
    )
    canvas = ImageDraw.Draw(image)
    corner = np.array([pixels.top, pixels.left]) - 0.5
    for spine, segmentation in segmentations.items():
        colour = tuple(round(255 * component) for component in get_spine_colour(spine))
        for contour in find_mask_contours(segmentation.mask) if segmentation.mask else []:
            points = ((contour - corner) * zoom)[:, ::-1]
            if segmentation.state == "present":
                canvas.line(points.ravel().tolist(), colour)
            else:
                canvas.point(points[:: math.ceil(4 / zoom)].ravel().tolist(), colour)
    if show_numbers:
        _draw_numbers(canvas, pixels, segmentations, zoom)
    return image


def place_spine_numbers(
    pixels: Patch, spines: Sequence[Seed | Segmentation], sizes_px: Array, min_radius_px: float, max_gap_px: float
) -> LabelLayout:
    """Place a label beside each spine, clear of all the spines' masks and of the dendrites.

    Parameters
    ----------
    pixels : Patch
        The intensities of the region in which the labels must lie. NaN outside the image.
    spines : sequence of Seed or Segmentation
        In order of priority.
    sizes_px : ndarray, (spines, 2)
        The height and the width of each label, in image pixels.
    min_radius_px : float
        The radius that stays clear about a head with no mask, or with a small one.
    max_gap_px : float
        The maximum distance from a head to its label. It is raised to the size of the largest mask.

    Returns
    -------
    LabelLayout
        In the pixels of `pixels.values`.
    """
    occupied = np.zeros(pixels.values.shape, bool)
    radii_px = np.full(len(spines), min_radius_px)
    for index, spine in enumerate(spines):
        if mask := spine.mask if isinstance(spine, Segmentation) else spine.initial_mask:
            Patch(mask.top - pixels.top, mask.left - pixels.left, mask.values).paint_label(occupied, True)
            radii_px[index] = max(min_radius_px, math.sqrt(np.count_nonzero(mask.values) / math.pi))
    heads_px = np.reshape([spine.position.yx_px for spine in spines], (-1, 2)) - [pixels.top, pixels.left]
    max_gap_px = max(max_gap_px, 2 * radii_px.max(initial=0))
    return place_labels(heads_px, radii_px, sizes_px, compute_foreground(pixels.values), max_gap_px, occupied)


def _draw_numbers(
    canvas: ImageDraw.ImageDraw, pixels: Patch, segmentations: Mapping[int, Segmentation], zoom: float
) -> None:
    """Write the number of each spine that has a mask, with a leader line if it is not adjacent."""
    outlined = {spine: segmentation for spine, segmentation in segmentations.items() if segmentation.mask}
    font = ImageFont.load_default(_FONT_SIZE_PX)
    sizes = np.reshape([(_FONT_SIZE_PX, font.getlength(str(spine)) + 3) for spine in outlined], (-1, 2))
    layout = place_spine_numbers(pixels, list(outlined.values()), sizes / zoom, 2 / zoom, _MAX_NUMBER_GAP_PX / zoom)
    spines = list(outlined)
    for index in layout.placed_indices:
        colour = tuple(round(255 * component) for component in get_spine_colour(spines[index]))
        centre, start, end = (np.array([layout.centres[index], *layout.leaders[index]])[:, ::-1] + 0.5) * zoom
        if math.dist(start, end) > _FONT_SIZE_PX / 2:
            canvas.line([*start, *end], tuple(2 * component // 3 for component in colour))
        canvas.text(tuple(centre), str(spines[index]), colour, font, anchor="mm")


def render_spine_crop(series: Series, frame: Array, spine: int, segmentation: Segmentation, size: int) -> Image.Image:
    """Return a square crop centred on one spine, with its outline.

    Parameters
    ----------
    series : Series
        Supplies the pixel size.
    frame : ndarray
        (height, width) image or projection.
    spine : int
        Spine number, which selects the colour.
    segmentation : Segmentation
        The spine's result in that frame.
    size : int
        Side of the output, in pixels.
    """
    crop_shape = np.round(
        (1 if series.has_physical_grid else 2) * _CROP_SIDE_UM / np.array(series.grid.pixel_sizes)
    ).astype(int)
    mask = segmentation.mask
    y, x = (
        ((mask.top + mask.bottom) / 2, (mask.left + mask.right) / 2)
        if mask
        else (segmentation.position.y_px, segmentation.position.x_px)
    )
    window = Patch(round(y - crop_shape[0] / 2), round(x - crop_shape[1] / 2), np.empty(crop_shape))
    pixels = Patch(window.top, window.left, window.crop_image(frame))
    contrast_limits = compute_contrast_limits(pixels.values[pixels.values != 0])
    return render_overlay(
        pixels, {spine: segmentation}, contrast_limits, size / crop_shape.min(), show_numbers=False
    ).resize((size, size))


def render_shape(distance: Array) -> Image.Image:
    """Return a shape in white on black, antialiased and upsampled twofold.

    Parameters
    ----------
    distance : ndarray
        (height, width) signed distance function, negative inside.
    """
    upsampled = Image.fromarray(distance).resize(
        (2 * distance.shape[1], 2 * distance.shape[0]), Image.Resampling.BILINEAR
    )
    return Image.fromarray((255 * np.clip(0.5 - 2 * np.asarray(upsampled), 0, 1)).astype(np.uint8))


def render_comparison(comparison: Comparison, side_px: int) -> Image.Image:
    """Return two tiles: the drawn outline with the network's before fine-tuning, and with its after.

    Parameters
    ----------
    comparison : Comparison
        An image and its three masks.
    side_px : int
        Side of each square tile.
    """
    box = Patch.from_mask(comparison.drawn | comparison.before | comparison.after) or Patch(0, 0, comparison.drawn)
    extent = max(box.values.shape) + 10
    top, left = (box.top + box.bottom - extent) // 2, (box.left + box.right - extent) // 2
    pixels = Patch(top, left, Patch(top, left, np.empty((extent, extent))).crop_image(comparison.image))
    montage = Image.new("RGB", (2 * side_px, side_px))
    for column, (mask, colour) in enumerate([(comparison.before, "#ff9d3a"), (comparison.after, "#4be07a")]):
        tile = render_overlay(pixels, {}, compute_contrast_limits(pixels.values), side_px / extent)
        for contour_mask, line_colour in (comparison.drawn, "white"), (mask, colour):
            for contour in find_mask_contours(Patch(-top, -left, contour_mask)):
                ImageDraw.Draw(tile).line(((contour + 0.5) * side_px / extent)[:, ::-1].ravel().tolist(), line_colour)
        montage.paste(tile, (column * side_px, 0))
    return montage


def write_overlay(result: Result, path: Path) -> None:
    """Write a montage of up to six evenly spaced frames with their outlines.

    Parameters
    ----------
    result : Result
        The measured project.
    path : Path
        The PNG file. Overwritten unconditionally.
    """
    frames = np.unique(np.linspace(0, len(result.series) - 1, 6).round().astype(int)).tolist()
    side_px = int(np.clip(2 * max(result.series.grid.to_grid(np.array(result.series.plane_shape))), 640, 1600))
    tiles = list(_render_frames(result, frames, side_px))
    column_count = min(len(frames), 3)
    width, height = tiles[0].size
    montage = Image.new("RGB", (column_count * width, math.ceil(len(tiles) / column_count) * height))
    for index, tile in enumerate(tiles):
        montage.paste(tile, (index % column_count * width, index // column_count * height))
    montage.save(path, "PNG")


def write_movie(result: Result, path: Path) -> None:
    """Write all frames with their outlines, at five frames per second.

    Parameters
    ----------
    result : Result
        The measured project.
    path : Path
        The GIF file. Overwritten unconditionally.
    """
    side_px = min(720, math.isqrt(_MAX_MOVIE_PIXELS // len(result.series)))
    frames = _render_frames(result, list(range(len(result.series))), side_px)
    next(frames).save(path, "GIF", save_all=True, append_images=frames, duration=200, loop=0)


def _render_frames(result: Result, frames: list[int], side_px: int) -> Iterator[Image.Image]:
    """Yield the overlay of each frame, with common contrast limits and a longer side of `side_px`."""
    series = result.series
    contrast_limits = np.median(
        [compute_contrast_limits(series.compute_max_projection(frame)) for frame in frames[:: -(-len(frames) // 5)]],
        axis=0,
    )
    for frame in frames:
        pixels = Patch(0, 0, series.compute_max_projection(frame))
        image = render_overlay(
            pixels,
            result.state.get_frame_segmentations(frame),
            tuple(contrast_limits),
            side_px / max(series.plane_shape),
        )
        image = ImageOps.expand(image, (0, _TITLE_HEIGHT_PX, 0, 0))
        ImageDraw.Draw(image).text((6, 2), f"frame {frame}", "white", font_size=14)
        yield image
