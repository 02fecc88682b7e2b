"""Places labels beside spines, so that none covers a spine, a dendrite or another label. Every view uses it.

It is greedy point-feature label placement: each label takes the cheapest free position among candidates on rays from
its spine's head. All coordinates are (y, x) in the pixels of one raster, in which integers are pixel centres.
"""

from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial import KDTree

from spinetrace.core.numerics.compiled import Array

HEAD_RADIUS_UM = 0.5
"""The radius about a head's centre that stays clear: that of a large mushroom spine."""
_FOREGROUND_FRACTION = 0.12  # of the range from the background to the brightest structure
_FOREGROUND_NOISE_RATIO = 5.0  # in standard deviations of the smoothed background
_SMOOTHING_SIGMA_PX = 1.5
_ANGLES = np.linspace(0, 2 * np.pi, 16, endpoint=False) - np.pi / 2  # upwards first, which wins a tie
_DIRECTIONS = np.column_stack([np.sin(_ANGLES), np.cos(_ANGLES)])
_GAP_FRACTIONS = np.linspace(0.15, 1, 12) ** 1.7  # of the maximum gap; denser near the head
_LEADER_FRACTIONS = np.linspace(0, 1, 8)[:, None]  # the points at which a leader line is tested
_NEIGHBOUR_COUNT = 8
# Costs, in units of the cost of the maximum gap.
_FOREGROUND_COST = 0.6  # of faint fluorescence under the label, and of foreground under its leader line
_AMBIGUITY_COST = 0.4  # of being nearer to another head
_CROSSING_COST = 1.5  # of a leader line that crosses a head, a label or another leader line


class LabelLayout(NamedTuple):
    """The positions of n labels. All are NaN for a label that has no free position.

    Attributes
    ----------
    centres : ndarray, (n, 2)
        The centre of each label's box.
    leaders : ndarray, (n, 2, 2)
        The ends of the line that joins them: at the edge of the head, and at the edge of the box.
    """

    centres: Array
    leaders: Array

    @property
    def placed_indices(self) -> list[int]:
        """The indices of the labels that have a position."""
        return np.flatnonzero(np.isfinite(self.centres[:, 0])).tolist()


def compute_foreground(intensity: Array) -> Array:
    """Return how visible the fluorescence is at each pixel.

    Parameters
    ----------
    intensity : ndarray, (height, width)
        On a linear scale. Missing pixels are NaN.

    Returns
    -------
    ndarray of float32, (height, width)
        0 at the background, rising to 1 on dendrites, spines and other bright structures.
    """
    is_valid = np.isfinite(intensity)
    if not is_valid.any():
        return np.zeros(intensity.shape, np.float32)
    filled = np.where(is_valid, intensity, np.median(intensity[is_valid])).astype(np.float32)
    smoothed = cv2.GaussianBlur(filled, (0, 0), _SMOOTHING_SIGMA_PX)
    low, background, peak = np.percentile(smoothed[is_valid], [16, 50, 99.8])
    threshold = max(_FOREGROUND_FRACTION * (peak - background), _FOREGROUND_NOISE_RATIO * (background - low))
    return np.asarray(np.clip((smoothed - background) / (threshold or 1), 0, 1), np.float32)


def place_labels(
    heads: Array,
    radii: Array | float,
    sizes: Array,
    foreground: Array,
    max_gap: float,
    occupied: Array | None = None,
    min_gap: float = 0.0,
) -> LabelLayout:
    """Choose a position for each label, in order of priority.

    A label lies inside the raster, and never on a head, on `occupied` or on another label. It lies on the foreground
    only if that surrounds its head, as on a soma. A label with no such position is left out.

    Parameters
    ----------
    heads : ndarray, (m, 2)
        The heads to keep clear. The first n are labelled.
    radii : float or ndarray, (m,)
        Of the heads.
    sizes : ndarray, (n, 2)
        The height and the width of each label.
    foreground : ndarray, (height, width)
        From `compute_foreground`. It defines the raster.
    max_gap : float
        The maximum distance from the edge of a head to its label.
    occupied : ndarray of bool, (height, width), optional
        Further pixels to keep clear, such as the spines' masks.
    min_gap : float
        The minimum length of a leader line.
    """
    label_count = len(sizes)
    layout = LabelLayout(np.full((label_count, 2), np.nan), np.full((label_count, 2, 2), np.nan))
    if not label_count or not foreground.size:
        return layout
    radii = np.broadcast_to(radii, len(heads))
    half_sizes = np.asarray(sizes, float) / 2
    gaps = min_gap + (max_gap - min_gap) * _GAP_FRACTIONS
    centres, leaders, costs = _build_candidates(heads, radii, half_sizes, foreground, gaps, occupied)
    search_radius = 2 * (radii.max() + max_gap + 2 * half_sizes.max())
    placed_indices = np.empty(0, int)
    for index in range(label_count):
        candidates = np.flatnonzero(np.isfinite(costs[index]))
        neighbours = placed_indices[np.abs(heads[placed_indices] - heads[index]).max(1) < search_radius]
        extents = half_sizes[neighbours] + half_sizes[index]
        offsets = np.abs(centres[index, candidates, None] - layout.centres[neighbours])
        candidates = candidates[~(offsets < extents).all(2).any(1)]
        if not len(candidates):
            continue
        candidate_leaders = leaders[index, candidates, None]
        is_crossing = _are_crossing(candidate_leaders, layout.leaders[neighbours])
        is_crossing |= _is_crossing_box(candidate_leaders, layout.centres[neighbours], half_sizes[neighbours])
        is_crossing |= _is_crossing_box(layout.leaders[neighbours], centres[index, candidates, None], half_sizes[index])
        best = candidates[np.argmin(costs[index, candidates] + _CROSSING_COST * is_crossing.sum(1))]
        layout.centres[index] = centres[index, best]
        layout.leaders[index] = leaders[index, best]
        placed_indices = np.append(placed_indices, index)
    return layout


def _build_candidates(
    heads: Array, radii: Array, half_sizes: Array, foreground: Array, gaps: Array, occupied: Array | None
) -> tuple[Array, Array, Array]:
    """Return the centres (n, k, 2), leaders (n, k, 2, 2) and costs (n, k) of k candidates; inf forbids one."""
    label_count = len(half_sizes)
    directions = np.tile(_DIRECTIONS, (len(gaps), 1))
    gaps = np.repeat(gaps, len(_DIRECTIONS))
    starts = heads[:label_count, None] + radii[:label_count, None, None] * directions
    ends = starts + gaps[:, None] * directions
    edge_distances = 1 / (np.abs(directions) / half_sizes[:, None]).max(2, keepdims=True)
    centres = ends + edge_distances * directions
    leaders = np.stack([starts, ends], axis=2)

    blocked = np.zeros(foreground.shape, np.uint8) if occupied is None else occupied.astype(np.uint8)
    for (y, x), radius in zip(np.round(heads).astype(int).tolist(), radii.tolist(), strict=True):
        cv2.circle(blocked, (x, y), round(radius), 1, cv2.FILLED)
    corners = np.floor(centres - half_sizes[:, None] + 0.5).astype(int)
    far_corners = np.ceil(centres + half_sizes[:, None] + 0.5).astype(int)
    is_free = ((corners >= 0) & (far_corners <= foreground.shape)).all(2)
    is_free &= _compute_box_means(blocked, corners, far_corners) == 0
    is_dark = is_free & (_compute_box_means((foreground >= 1).astype(np.uint8), corners, far_corners) == 0)
    is_free &= is_dark | ~is_dark.any(1, keepdims=True)

    points = starts[:, :, None] + _LEADER_FRACTIONS * (ends - starts)[:, :, None]
    rows, columns = np.moveaxis(np.clip(points.round().astype(int), 0, np.subtract(foreground.shape, 1)), 3, 0)
    costs = gaps / gaps.max() + _FOREGROUND_COST * (
        _compute_box_means(foreground, corners, far_corners) + foreground[rows, columns].mean(2)
    )
    # The first neighbour of a head is itself, or another head at the same position.
    ranks = range(2, min(_NEIGHBOUR_COUNT + 1, len(heads)) + 1)
    if ranks:
        neighbours = KDTree(heads).query(heads[:label_count], ranks)[1]
        offsets = heads[neighbours][:, None] - starts[:, :, None]
        along = (offsets * directions[:, None]).sum(3).clip(0, gaps[:, None])
        leader_distances = np.linalg.norm(offsets - along[..., None] * directions[:, None], axis=3)
        costs += _CROSSING_COST * (leader_distances < 0.8 * radii[neighbours][:, None]).any(2)
        neighbour_distances = np.linalg.norm(heads[neighbours][:, None] - centres[:, :, None], axis=3).min(2)
        costs += _AMBIGUITY_COST * (neighbour_distances < np.linalg.norm(centres - heads[:label_count, None], axis=2))
    return centres, leaders, np.where(is_free, costs, np.inf)


def _compute_box_means(image: Array, corners: Array, far_corners: Array) -> Array:
    """Return the mean of `image` in each box, by a summed-area table. `far_corners` are exclusive."""
    table = cv2.integral(image, sdepth=cv2.CV_64F)
    top, left = np.moveaxis(corners.clip(0, image.shape), -1, 0)
    bottom, right = np.moveaxis(far_corners.clip(0, image.shape), -1, 0)
    sums = table[bottom, right] - table[top, right] - table[bottom, left] + table[top, left]
    return np.asarray(sums / np.maximum((bottom - top) * (right - left), 1))


def _are_crossing(first: Array, second: Array) -> Array:
    """Return whether line segments intersect. Both are (..., 2, 2), and are broadcast."""

    def is_straddling(line: Array, other: Array) -> Array:
        direction = line[..., 1:, :] - line[..., :1, :]
        offsets = other - line[..., :1, :]
        sides = direction[..., 0] * offsets[..., 1] - direction[..., 1] * offsets[..., 0]
        return np.asarray(sides[..., 0] * sides[..., 1] < 0)

    return is_straddling(first, second) & is_straddling(second, first)


def _is_crossing_box(lines: Array, centres: Array, half_sizes: Array) -> Array:
    """Return whether line segments, (..., 2, 2), intersect boxes, by the separating axis theorem."""
    half_lines = (lines[..., 1, :] - lines[..., 0, :]) / 2
    offsets = lines[..., 0, :] + half_lines - centres
    is_overlapping = (np.abs(offsets) < half_sizes + np.abs(half_lines)).all(-1)
    normal_offsets = offsets[..., 0] * half_lines[..., 1] - offsets[..., 1] * half_lines[..., 0]
    return np.asarray(is_overlapping & (np.abs(normal_offsets) < (half_sizes * np.abs(half_lines[..., ::-1])).sum(-1)))
