"""Detects spine heads in one frame, as the local maxima of the network's output."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial import KDTree

from spinetrace.core.detection.context_features import compute_context_features
from spinetrace.core.detection.intensity_map import IntensityMap
from spinetrace.core.detection.network import (
    ANY_HEAD_CHANNEL,
    HEAD_CHANNEL,
    INPUT_SIDE_MULTIPLE,
    OUTPUT_STRIDE,
    SHAFT_CHANNEL,
)
from spinetrace.core.detection.normalization import LEVEL_STEP_UM, NormalizedImage
from spinetrace.core.detection.point_set_registration import AXIS_WEIGHTS
from spinetrace.core.networks.runtime import Network
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.threads import SINGLE_THREAD, Threads

MIN_HEAD_LOGIT = -2.5
"""Peaks with a lower head logit are discarded."""
_MAX_TILE_SIZE = 704  # input pixels, without the margins
_TILE_MARGIN = 64  # input pixels: approximately the radius of the network's receptive field
_MIN_HEAD_SEPARATION_UM = np.array([4.0, 0.5, 0.5])  # two-photon microscopes do not resolve closer heads
_MAX_SHAFT_DISTANCE_UM = 3.0  # assumed where no shaft is nearer
_SHAFT_SAMPLE_COUNT = 25  # elements of the shaft map that give its direction: a few µm of shaft
_REFLECTION_AXES = ((-1,), (-2,), (-2, -1))
_EMPTY_LOGIT = -4.0  # a window with no higher head logit would have no peak after averaging over reflections


class HeadDetections(NamedTuple):
    """The candidate heads of one frame, detected with a low threshold.

    Attributes
    ----------
    positions_um : ndarray, shape (heads, 3)
        The z, y and x, from the centre of the frame's first voxel.
    head_logits : ndarray, shape (heads,)
        The logit that there is any head.
    spine_logits : ndarray, shape (heads,)
        The logit that an annotator would count the head as a spine.
    shaft_distances_um : ndarray, shape (heads,)
        The distance to the nearest centre line of a shaft.
    features : ndarray of float32, shape (heads, features)
        The inputs of the network's last layer, followed by the context features.
    shaft_directions : ndarray, shape (heads, 2)
        The y and x of a unit vector along the nearest shaft. Its sign is arbitrary.
    intensity_map : IntensityMap or None
        The fluorescence of the whole frame, if it is compared with other imaging sessions.
    """

    positions_um: Array
    head_logits: Array
    spine_logits: Array
    shaft_distances_um: Array
    features: Array
    shaft_directions: Array
    intensity_map: IntensityMap | None


def detect_heads(
    network: Network,
    frame: Array,
    pixel_sizes: tuple[float, float],
    z_step: float = 1.0,
    is_compared: bool = False,
    threads: Threads = SINGLE_THREAD,
) -> HeadDetections:
    """Detect the heads in one frame. The network runs on tiles, which bounds the memory.

    Parameters
    ----------
    network : Network
        The detector's U-Net.
    frame : ndarray, shape (height, width) or (slices, height, width)
        The intensities. Missing pixels are NaN.
    pixel_sizes : tuple of float
        The pixel size along y and x, in µm.
    z_step : float
        The distance between slices, in µm.
    is_compared : bool
        Whether the frame is compared with other imaging sessions. A single missed head is then a false event, so the
        network's output is averaged over four reflections of its input, and the fluorescence is kept.
    threads : Threads
        Runs the tiles.

    Returns
    -------
    HeadDetections
        The peaks above `MIN_HEAD_LOGIT`, after non-maximum suppression.
    """
    image = NormalizedImage(frame, pixel_sizes, z_step)
    output_shape = [-(-side // OUTPUT_STRIDE) for side in image.shape]
    head_map, shaft_map = np.empty((2, len(image), *output_shape), np.float16)

    def find_tile_peaks(tile: tuple[_TileSpan, _TileSpan, int]) -> tuple[Array, Array, Array]:
        """Fill the tile's part of both maps, and return the indices, features and logits of its peaks."""
        rows, columns, level = tile
        window = image.extract_window(level, rows.input_start, columns.input_start, rows.input_size, columns.input_size)
        outputs = _run_network(network, window, _REFLECTION_AXES if is_compared else ())
        feature_maps, logit_maps = (np.moveaxis(maps[:, rows.source, columns.source], 0, -1) for maps in outputs)
        head_logits = np.ascontiguousarray(logit_maps[..., ANY_HEAD_CHANNEL])
        head_map[level, rows.destination, columns.destination] = head_logits
        shaft_map[level, rows.destination, columns.destination] = logit_maps[..., SHAFT_CHANNEL]
        is_peak = (head_logits > MIN_HEAD_LOGIT) & (head_logits == cv2.dilate(head_logits, np.ones((3, 3), np.uint8)))
        tile_origin = np.array([level, rows.destination.start, columns.destination.start])
        return np.argwhere(is_peak[None]) + tile_origin, feature_maps[is_peak], logit_maps[is_peak].astype(float)

    tiles = list(product(_split_axis(image.shape[0]), _split_axis(image.shape[1]), range(len(image))))
    peak_indices, features, logits = map(np.concatenate, zip(*threads.map(find_tile_peaks, tiles), strict=True))

    spacing_um = np.r_[LEVEL_STEP_UM, OUTPUT_STRIDE * np.multiply(frame.shape[-2:], pixel_sizes) / image.shape]
    origin_um = np.r_[image.level_slices[0] * z_step, (spacing_um[1:] - pixel_sizes) / 2]
    positions_um = origin_um + spacing_um * _refine_peaks(head_map, peak_indices)

    # Non-maximum suppression: of two unresolvable peaks, the weaker is removed.
    first, second = KDTree(positions_um / _MIN_HEAD_SEPARATION_UM).query_pairs(1, output_type="ndarray").T
    suppressed = np.where(logits[first, ANY_HEAD_CHANNEL] < logits[second, ANY_HEAD_CHANNEL], first, second)
    peak_indices, positions_um, logits, features = (
        np.delete(array, suppressed, 0) for array in (peak_indices, positions_um, logits, features)
    )

    context_features = compute_context_features(positions_um, peak_indices, logits[:, HEAD_CHANNEL], image, shaft_map)
    features = np.column_stack([features, context_features]).astype(np.float32)
    shaft_positions_um = origin_um + spacing_um * np.argwhere(shaft_map > 0)
    shaft_distances_um = KDTree(shaft_positions_um).query(positions_um)[0].clip(max=_MAX_SHAFT_DISTANCE_UM)
    spine_logits = logits[:, HEAD_CHANNEL] + context_features @ network.constants["context_weights"]
    directions = _estimate_shaft_directions(positions_um, shaft_positions_um)
    intensity_map = None
    if is_compared:
        intensities = image.compute_head_means((output_shape[0], output_shape[1]))
        intensity_map = IntensityMap.from_intensities(intensities, origin_um, spacing_um)
    head_logits = logits[:, ANY_HEAD_CHANNEL]
    return HeadDetections(
        positions_um, head_logits, spine_logits, shaft_distances_um, features, directions, intensity_map
    )


def _run_network(network: Network, window: Array, reflection_axes: Sequence[tuple[int, ...]]) -> list[Array]:
    """Return the feature maps and the logit maps of one window, averaged with those of its reflections."""
    outputs = [maps[0] for maps in network.run(window[None])]
    if not reflection_axes or outputs[1][ANY_HEAD_CHANNEL].max() < _EMPTY_LOGIT:
        return outputs
    for axes in reflection_axes:
        reflected_outputs = network.run(np.flip(window, axes)[None].copy())
        outputs = [total + np.flip(maps[0], axes) for total, maps in zip(outputs, reflected_outputs, strict=True)]
    return [total / (1 + len(reflection_axes)) for total in outputs]


def _estimate_shaft_directions(heads_um: Array, shafts_um: Array) -> Array:
    """Return the principal axis in y and x of the shaft points that are nearest to each head, (heads, 2)."""
    if len(shafts_um) < _SHAFT_SAMPLE_COUNT:
        return np.tile([0.0, 1.0], (len(heads_um), 1))
    nearest = KDTree(shafts_um * AXIS_WEIGHTS).query(heads_um * AXIS_WEIGHTS, _SHAFT_SAMPLE_COUNT)[1]
    points_um = shafts_um[nearest, 1:]
    offsets_um = points_um - points_um.mean(1, keepdims=True)
    return np.asarray(np.linalg.eigh(offsets_um.mT @ offsets_um).eigenvectors[..., 1])


class _TileSpan(NamedTuple):
    """The extent of a tile along one axis."""

    input_start: int
    input_size: int  # including the margins
    source: slice  # of the tile's output, without the margins
    destination: slice  # of the whole frame's output


def _split_axis(length: int) -> list[_TileSpan]:
    """Split an axis of `length` input pixels into nearly equal tiles with overlapping margins."""
    tile_size = INPUT_SIDE_MULTIPLE * math.ceil(length / math.ceil(length / _MAX_TILE_SIZE) / INPUT_SIDE_MULTIPLE)
    spans = []
    for start in range(0, length, tile_size):
        stop = min(start + tile_size, length)
        input_start = max(start - _TILE_MARGIN, 0)
        input_stop = min(stop + _TILE_MARGIN, length)
        input_size = -(-(input_stop - input_start) // INPUT_SIDE_MULTIPLE) * INPUT_SIDE_MULTIPLE
        source = slice((start - input_start) // OUTPUT_STRIDE, -(-(stop - input_start) // OUTPUT_STRIDE))
        destination = slice(start // OUTPUT_STRIDE, -(-stop // OUTPUT_STRIDE))
        spans.append(_TileSpan(input_start, input_size, source, destination))
    return spans


def _refine_peaks(logits: Array, peak_indices: Array) -> Array:
    """Return fractional peak indices, (peaks, 3), by parabolic interpolation along each axis."""
    refined = peak_indices.astype(float)
    max_index = np.subtract(logits.shape, 1)
    for axis, step in enumerate(np.eye(3, dtype=int)):
        before, centre, after = (
            logits[*np.clip(peak_indices + sign * step, 0, max_index).T].astype(float) for sign in (-1, 0, 1)
        )
        is_interior = (peak_indices[:, axis] > 0) & (peak_indices[:, axis] < max_index[axis])
        offsets = (after - before) / np.maximum(2 * (2 * centre - before - after), 1e-6)
        refined[:, axis] += is_interior * np.clip(offsets, -0.5, 0.5)
    return refined
