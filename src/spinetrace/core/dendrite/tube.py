"""The intensity model of one shaft: `brightness(s) × profile(|u| / width(s))`.

Here s is the arc length along the centre line and u is the signed distance from it, both in grid pixels.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from spinetrace.core.image.grid import MICRON
from spinetrace.core.numerics.compiled import Array, jit_inline, jit_nogil, to_unsigned
from spinetrace.core.numerics.patch import Patch

HALF_WIDTH = round(2.0 * MICRON)
"""Extent of the profile to each side of the centre line, in grid pixels."""
MAX_SPINE_DISTANCE = 5.3 * MICRON
"""Largest distance of a spine from its shaft, in grid pixels."""
_EDGE_FRACTION = 0.3  # the blurred projection of a cylinder has about this fraction of its peak at the true edge
_REFERENCE_SIGMA = 1.5 * MICRON  # along the centre line
_CHUNK_POINTS = round(40 * MICRON)
_CHUNK_OVERLAP_POINTS = round(6 * MICRON)


class Tube(NamedTuple):
    """One shaft, sampled at n points that are about one grid pixel apart.

    Attributes
    ----------
    line : (n, 2) float64 array
        The centre line as (y, x) in grid pixels.
    brightness : (n,) float32 array
        Intensity on the centre line.
    width : (n,) float32 array
        Dimensionless factor by which `profile` is stretched.
    profile : (HALF_WIDTH + 2,) float32 array
        Fraction of the peak intensity at each whole grid pixel from the centre. It does not increase.
    observed_fraction : (n,) float32 array
        Fraction of the central pixels that had data and were outside `exclusion_radius`.
    exclusion_radius : float
        Pixels within this many grid pixels of an earlier line were not fitted. Negative if this shaft lies at another
        depth than the earlier lines.
    """

    line: Array
    brightness: Array
    width: Array
    profile: Array
    observed_fraction: Array
    exclusion_radius: float

    @property
    def equivalent_width(self) -> Array:
        """(n,): the transverse integral over the peak, in grid pixels. Blur increases this, but not the integral."""
        return np.asarray(self.width * (2 * self.profile.sum() - self.profile[0]))

    @property
    def smoothed_brightness(self) -> Array:
        """(n,): `brightness` averaged along a few µm."""
        return np.asarray(ndimage.gaussian_filter1d(self.brightness, _REFERENCE_SIGMA, truncate=3))

    @property
    def edge_radius(self) -> float:
        """Distance from the centre line to the shaft's edge where `width` is 1, in grid pixels."""
        return float(np.interp(-_EDGE_FRACTION, -self.profile, np.arange(len(self.profile))))

    def select_span(self, span: slice) -> Tube:
        """Return the tube restricted to the points in `span`."""
        return self._replace(
            line=self.line[span],
            brightness=self.brightness[span],
            width=self.width[span],
            observed_fraction=self.observed_fraction[span],
        )

    def render_maps(self, shape: tuple[int, ...]) -> Iterator[tuple[Patch, Array, Array]]:
        """Render the tube in windows around consecutive chunks of its centre line.

        A single window around a long diagonal shaft would cover the whole field.

        Parameters
        ----------
        shape : tuple of int
            (height, width) of the working grid.

        Yields
        ------
        intensity : Patch
            The chunk's modelled intensity. The chunks' intensities add up to the tube's.
        edge_distance : float32 array of the patch's shape
            Signed distance to the shaft's edge, in grid pixels. Infinite where another chunk is nearer.
        brightness : float32 array of the patch's shape
            `smoothed_brightness` at the nearest point of the centre line.
        """
        point_count = len(self.line)
        smoothed_brightness = self.smoothed_brightness
        edge_radius = self.edge_radius
        boundaries = np.linspace(0, point_count, point_count // _CHUNK_POINTS + 2).round().astype(int).tolist()
        for start, stop in pairwise(boundaries):
            chunk = self.line[start:stop]
            corner = np.clip(np.floor(chunk.min(0) - MAX_SPINE_DISTANCE - MICRON), 0, shape).astype(int)
            opposite_corner = np.clip(np.ceil(chunk.max(0) + MAX_SPINE_DISTANCE + MICRON), 0, shape).astype(int)
            rows, columns = opposite_corner - corner
            search_start = max(start - _CHUNK_OVERLAP_POINTS, 0)
            search_stop = min(stop + _CHUNK_OVERLAP_POINTS, point_count)
            arc_length, squared_distance = _project_pixels(self.line - corner, search_start, search_stop, rows, columns)
            intensity, edge_distance, brightness = _render_chunk(
                arc_length,
                squared_distance,
                start,
                stop,
                self.brightness,
                smoothed_brightness,
                self.width,
                self.profile,
                edge_radius,
            )
            yield Patch(int(corner[0]), int(corner[1]), intensity), edge_distance, brightness


@jit_inline
def interpolate_profile(profile: Array, distance: np.float32) -> tuple[np.float32, np.float32]:
    """Interpolate a profile linearly.

    Parameters
    ----------
    profile : (HALF_WIDTH + 2,) float32 array
        Its last two values must be equal, so that it is constant beyond its end.
    distance : float32
        From the centre, in grid pixels at a width of 1. Not negative.

    Returns
    -------
    value, slope : float32
    """
    index = min(np.uint32(distance), np.uint32(HALF_WIDTH))
    slope = profile[index + np.uint32(1)] - profile[index]
    return profile[index] + slope * (distance - np.float32(index)), slope


@jit_nogil
def _project_pixels(line: Array, start: int, stop: int, rows: int, columns: int) -> tuple[Array, Array]:
    """Return, for each pixel near `line[start:stop]`, the nearest point's arc length and the squared distance to it."""
    arc_length = np.zeros((rows, columns), np.float32)
    squared_distance = np.full((rows, columns), np.inf, np.float32)
    # Long chords approximate the line well enough for distant pixels. Only the pixels in the profile need short ones.
    for stride, radius, min_squared_distance in (
        (12, MAX_SPINE_DISTANCE + HALF_WIDTH / 2, (HALF_WIDTH + 1.0) ** 2),
        (4, HALF_WIDTH + 4.0, 0.0),
    ):
        for point in range(start // stride * stride, stop - 1, stride):
            chord_points = min(stride, len(line) - 1 - point)
            y, x = np.float32(line[point, 0]), np.float32(line[point, 1])
            chord_y = np.float32(line[point + chord_points, 0] - y)
            chord_x = np.float32(line[point + chord_points, 1] - x)
            inverse_norm = np.float32(1 / (chord_y * chord_y + chord_x * chord_x + 1e-12))
            lower_bound = np.float32(min_squared_distance)
            left = max(int(x - radius), 0)
            right = max(min(int(x + radius) + 1, columns), 0)
            for row in range(max(int(y - radius), 0), min(int(y + radius) + 1, rows)):
                dy = np.float32(row) - y
                for offset in range(right - left):
                    pixel = to_unsigned(row), to_unsigned(left + offset)
                    dx = np.float32(np.int32(left + offset)) - x
                    fraction = min(max((dy * chord_y + dx * chord_x) * inverse_norm, np.float32(0)), np.float32(1))
                    squared = max((dy - fraction * chord_y) ** 2 + (dx - fraction * chord_x) ** 2, lower_bound)
                    position = np.float32(point) + fraction * np.float32(chord_points)
                    arc_length[pixel] = position if squared < squared_distance[pixel] else arc_length[pixel]
                    squared_distance[pixel] = min(squared, squared_distance[pixel])
    return arc_length, squared_distance


@jit_nogil
def _render_chunk(
    arc_length: Array,
    squared_distance: Array,
    start: int,
    stop: int,
    brightness: Array,
    smoothed_brightness: Array,
    width: Array,
    profile: Array,
    edge_radius: float,
) -> tuple[Array, Array, Array]:
    """Return the maps of `Tube.render_maps` for the pixels whose `arc_length` is from `start` up to `stop`."""
    intensity = np.zeros(arc_length.shape, np.float32)
    edge_distance = np.empty(arc_length.shape, np.float32)
    reference = np.zeros(arc_length.shape, np.float32)
    point_count = len(brightness)
    for y in range(arc_length.shape[0]):
        for x in range(arc_length.shape[1]):
            distance = np.sqrt(squared_distance[y, x]) if start <= arc_length[y, x] < stop else np.float32(np.inf)
            edge_distance[y, x] = distance
            if distance < MAX_SPINE_DISTANCE + HALF_WIDTH / 2:
                s = to_unsigned(min(int(arc_length[y, x]), point_count - 2))
                fraction = arc_length[y, x] - np.float32(s)
                next_s = s + to_unsigned(1)
                local_width = width[s] + fraction * (width[next_s] - width[s])
                signed_distance = distance - np.float32(edge_radius) * local_width
                local_mean = smoothed_brightness[s] + fraction * (smoothed_brightness[next_s] - smoothed_brightness[s])
                edge_distance[y, x] = signed_distance
                reference[y, x] = local_mean
                if distance < HALF_WIDTH * local_width:
                    peak = brightness[s] + fraction * (brightness[next_s] - brightness[s])
                    intensity[y, x] = peak * interpolate_profile(profile, distance / local_width)[0]
    return intensity, edge_distance, reference
