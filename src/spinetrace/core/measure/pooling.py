"""Pools each spine's measurements over its frames, and freezes the pooled values when the user accepts them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from spinetrace.core.image.measurement_records import collect_values
from spinetrace.core.image.segmentation import Segmentation
from spinetrace.core.image.series import Series
from spinetrace.core.measure.temporal_smoothing import (
    THREE_CLASS_PARAMETERS,
    smooth_class_probabilities,
    smooth_lengths,
)
from spinetrace.core.measure.volumes import PooledVolumes, compute_pooled_volumes
from spinetrace.core.networks.outline_inputs import CLASS_NAMES
from spinetrace.core.numerics.compiled import Array

EMPTY_SEGMENTATION = Segmentation(None, "absent", math.nan, math.nan, math.nan)
"""The placeholder for a row that has no segmentation, or that is left out of the measurements."""


def is_measurable(segmentation: Segmentation) -> bool:
    """Return whether the spine is present and has a mask."""
    return segmentation.state == "present" and segmentation.mask is not None


class TemporalPooling:
    """The quantities that depend on all of a spine's frames: volume, neck length and class.

    Parameters
    ----------
    rows : sequence of Segmentation
        A segmentation for each spine and frame, ordered by spine and then by frame. A row that is not to be measured
        is `EMPTY_SEGMENTATION`.
    series : Series
        The series, which gives the number of frames and the imaging sessions.

    Attributes
    ----------
    session_indices : (frames,) int
        The imaging session of each frame.
    has_three_classes : (rows,) bool
        Whether a row has no probability of being a filopodium, as project formats up to 3 stored it.
    """

    def __init__(self, rows: Sequence[Segmentation], series: Series) -> None:
        self._rows = rows
        self._frame_count = len(series)
        self._is_new_session = np.array([series.is_new_session(*pair) for pair in pairwise(range(len(series)))], bool)
        self._is_pooled = np.array([_is_pooled(row) for row in rows], bool)
        self.session_indices = np.r_[0, self._is_new_session.cumsum()]
        self.has_three_classes = np.array([0 < len(row.class_probabilities) < len(CLASS_NAMES) for row in rows], bool)

    def compute_volumes(self) -> PooledVolumes:
        """Return the results of `compute_pooled_volumes` for all spines, concatenated to shape (rows,)."""
        starts = range(0, len(self._rows), self._frame_count)
        by_spine = [compute_pooled_volumes(self._rows[start : start + self._frame_count]) for start in starts]
        return PooledVolumes._make(np.concatenate([np.empty((3, 0)), *by_spine], axis=1))

    def compute_neck_lengths(self, pixel_size: float = 1.0) -> Array:
        """Return (rows,) float64: the neck lengths as a running median within each imaging session.

        Parameters
        ----------
        pixel_size : float
            The size of a pixel in the unit of the result.
        """
        measurements = [row.measurement for row in self._rows]
        lengths = collect_values(measurements, lambda record: record.neck_length_px) * pixel_size
        by_spine = np.where(self._is_pooled, lengths, np.nan).reshape(-1, self._frame_count)
        smoothed = np.ravel([smooth_lengths(spine_lengths, self.session_indices) for spine_lengths in by_spine])
        return np.where(self._is_pooled, smoothed, lengths)

    def compute_class_probabilities(self) -> Array:
        """Return (rows, classes) float64, in the order of `CLASS_NAMES`. A row with no classes is NaN."""
        unpooled = np.reshape(
            [
                [
                    row.class_probabilities.get(name, 0.0 if row.class_probabilities else math.nan)
                    for name in CLASS_NAMES
                ]
                for row in self._rows
            ],
            (-1, len(CLASS_NAMES)),
        )
        by_spine = unpooled.reshape(-1, self._frame_count, len(CLASS_NAMES))
        smoothed = smooth_class_probabilities(by_spine, self._is_new_session)
        is_three_class = self.has_three_classes.reshape(-1, self._frame_count).any(1) & ~(by_spine[..., -1] > 0).any(1)
        smoothed[is_three_class, :, :-1] = smooth_class_probabilities(
            by_spine[is_three_class, :, :-1], self._is_new_session, THREE_CLASS_PARAMETERS
        )
        smoothed[is_three_class, :, -1] *= 0
        return np.where(self._is_pooled[:, None], smoothed.reshape(unpooled.shape), unpooled)


def freeze_pooled_measurements(segmentations: Sequence[Segmentation | None], series: Series) -> dict[int, Segmentation]:
    """Return one spine's segmentations with their pooled aperture factor, neck length and class probabilities.

    Later edits to the spine's other frames do not change these values.

    Parameters
    ----------
    segmentations : sequence of Segmentation or None
        The spine's segmentation in each frame of `series`.
    series : Series
        The series.

    Returns
    -------
    dict of int to Segmentation
        By frame, for the frames that have a `SpineMeasurement`.
    """
    rows = [
        segmentation if segmentation and is_measurable(segmentation) else EMPTY_SEGMENTATION
        for segmentation in segmentations
    ]
    pooling = TemporalPooling(rows, series)
    aperture_factors = pooling.compute_volumes().aperture_factor
    neck_lengths_px = pooling.compute_neck_lengths()
    class_probabilities = pooling.compute_class_probabilities()
    frozen_segmentations = {}
    for frame, row in enumerate(rows):
        if row.current_measurement is None:
            continue
        measurement = replace(
            row.current_measurement,
            accepted_aperture_factor=float(aperture_factors[frame]),
            neck_length_px=float(neck_lengths_px[frame]),
        )
        classes = {name: float(class_probabilities[frame, CLASS_NAMES.index(name)]) for name in row.class_probabilities}
        frozen_segmentations[frame] = replace(row, class_probabilities=classes, measurement=measurement)
    return frozen_segmentations


def _is_pooled(segmentation: Segmentation) -> bool:
    """Return False for a row whose values are final: drawn, accepted with a volume, or measured by photometry 1."""
    if segmentation.source == "drawn" or segmentation.legacy_measurement:
        return False
    measurement = segmentation.current_measurement
    accepted_factor = measurement.accepted_aperture_factor if measurement else None
    return accepted_factor is None or math.isnan(accepted_factor)
