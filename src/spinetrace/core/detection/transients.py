"""Finds the frames between keyframes in which a spot appears briefly, so that the detector also runs on those."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial import KDTree

from spinetrace.core.frames.series_model import SeriesModel
from spinetrace.core.frames.template import Template
from spinetrace.core.image.grid import MICRON
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.imaging import select_quantile
from spinetrace.core.numerics.threads import Threads

_STRIDE = 2  # grid pixels for each pixel of the comparison


class Parameters(NamedTuple):
    """The thresholds for a spot that the template lacks."""

    motion_tolerance_grid: float = 0.25 * MICRON  # by which a structure may move without being new
    min_ratio: float = 2.0  # of a new spot's intensity to the template's there
    min_sigmas: float = 2.0  # of a grid pixel's noise, which smoothing lowers about fivefold
    min_fraction: float = 0.08  # of the shafts' intensity
    link_radius_grid: float = 0.6 * MICRON  # between a spot's positions in consecutive frames
    frames_per_run: int = 3  # keyframes per transient spot, to average out noise
    max_frame_count: int = 60  # so that time and memory stay bounded


PARAMETERS = Parameters()


@dataclass
class _Run:
    """One spot that the template lacks, in consecutive frames."""

    position_grid: Array
    first_frame: int
    last_frame: int
    peak_excess: float


def find_transient_frames(series_model: SeriesModel, keyframes: Sequence[int], threads: Threads) -> list[int]:
    """Find additional keyframes that cover the new spots which last too briefly for `keyframes`.

    Parameters
    ----------
    series_model : SeriesModel
        The registered series. A series with several sessions gets no additional keyframes.
    keyframes : sequence of int
        The frames that are already selected.
    threads : Threads
        Registers the frames in parallel.

    Returns
    -------
    list of int
        Sorted, and disjoint from `keyframes`.
    """
    frame_count = len(series_model.series)
    if len(keyframes) == frame_count or series_model.series.session_starts or not series_model.templates:
        return []
    template = series_model.templates[0]
    kernel_size = 2 * round(PARAMETERS.motion_tolerance_grid / _STRIDE) + 1
    expected = np.where(template.plane.observed, template.plane.smoothed_signal, np.inf)[::_STRIDE, ::_STRIDE]
    expected = cv2.dilate(expected.astype(np.float32), np.ones((kernel_size, kernel_size), np.uint8))
    min_excess = PARAMETERS.min_fraction * select_quantile(template.plane.smoothed_signal, 0.99)
    runs: list[_Run] = []
    active: list[_Run] = []
    all_spots = threads.prefetch_results(
        lambda frame: _find_new_spots(series_model, frame, template, expected, min_excess), range(frame_count)
    )
    for frame, spots in enumerate(all_spots):
        active = _extend_runs(active, spots, frame)
        runs += [run for run in active if run.first_frame == frame - 1]
    selected = set(keyframes)
    for run in sorted(runs, key=lambda run: -run.peak_excess):
        keyframe_count = sum(run.first_frame <= frame <= run.last_frame for frame in selected)
        if keyframe_count < PARAMETERS.frames_per_run and len(selected) < len(keyframes) + PARAMETERS.max_frame_count:
            selected |= {
                round(frame) for frame in np.linspace(run.first_frame, run.last_frame, PARAMETERS.frames_per_run)
            }
    return sorted(selected - set(keyframes))


def _find_new_spots(
    series_model: SeriesModel, frame: int, template: Template, expected: Array, min_excess: float
) -> Array:
    """Return (n, 3): y and x on the template's grid, and the intensity in excess of `expected`."""
    plane, alignment = series_model.register_frame(frame)
    if alignment.template is not template:
        return np.empty((0, 3))
    gain = math.exp(alignment.log_gain)
    image = np.where(plane.observed, plane.smoothed_signal, np.nan)[::_STRIDE, ::_STRIDE].copy()
    image = np.nan_to_num(alignment.warp.resample_image(image, _STRIDE, expected.shape)) / np.float32(gain)
    threshold = max(min_excess, PARAMETERS.min_sigmas * math.sqrt(plane.noise.dark_variance) / gain)
    is_new = (image - expected > threshold) & (image > PARAMETERS.min_ratio * expected)
    is_new &= image == cv2.dilate(image, np.ones((5, 5), np.uint8))
    return np.column_stack([_STRIDE * np.argwhere(is_new), image[is_new] - expected[is_new]])


def _extend_runs(active: list[_Run], spots: Array, frame: int) -> list[_Run]:
    """Return the runs that reach `frame`, with a new one for each spot that continues none."""
    positions = np.reshape([run.position_grid for run in active], (-1, 2))
    nearest = KDTree(positions).query(spots[:, :2], distance_upper_bound=PARAMETERS.link_radius_grid)[1]
    extended = []
    for spot, index in zip(spots, np.atleast_1d(nearest).tolist(), strict=True):
        if index == len(active):
            extended.append(_Run(spot[:2], frame, frame, spot[2]))
        elif active[index].last_frame < frame:
            run = active[index]
            run.position_grid = spot[:2]
            run.last_frame = frame
            run.peak_excess = max(run.peak_excess, spot[2])
            extended.append(run)
    return extended
