"""A spine's volumes, from the weighted sums in all of its frames.

The narrow aperture at the head gives a low-noise sum that misses part of the intensity. The total intensity is complete
but noisy. Their ratio, the aperture factor, depends only on the spine's shape, so it is pooled over the frames. The
sum itself is not pooled.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from spinetrace.core.image.measurement_records import APERTURE_TERM_SIGNS, SpineMeasurement, collect_values
from spinetrace.core.image.segmentation import Segmentation
from spinetrace.core.numerics.compiled import Array


class Parameters(NamedTuple):
    """The prior on the regression of the log aperture factor on the log sum."""

    slope_mean: float = 0.1  # positive, as a growing head extends beyond the aperture
    slope_sigma: float = 0.1
    slope_range: tuple[float, float] = (0.0, 0.6)
    min_residual_sigma: float = 0.01  # of a log factor
    median_frame_count: int = 11  # a running median preserves a persistent change of shape as a step


PARAMETERS = Parameters()


class PooledVolumes(NamedTuple):
    """One spine's values by frame. Each is (frames,) float64, with NaN where it is undefined.

    Attributes
    ----------
    volume_px : Array
        The table's `volume`, in pixels².
    net_intensity : Array
        The spine's own intensity under the aperture weights.
    aperture_factor : Array
        The spine's total intensity over `net_intensity`, pooled over the frames.
    """

    volume_px: Array
    net_intensity: Array
    aperture_factor: Array


def collect_aperture_terms(measurements: Sequence[SpineMeasurement | None]) -> Array:
    """Return (5, measurements) float64: a row for each field of `ApertureTerms`, with NaN for None."""
    missing_terms = (math.nan,) * len(APERTURE_TERM_SIGNS)
    rows = [measurement.aperture_terms if measurement else missing_terms for measurement in measurements]
    return np.array(rows, float).reshape(-1, len(APERTURE_TERM_SIGNS)).T.copy()


def compute_pooled_volumes(segmentations: Sequence[Segmentation | None]) -> PooledVolumes:
    """Compute one spine's volumes, with the aperture factor pooled over its frames.

    A drawn mask has its own factor, and an accepted one keeps the factor that it was accepted with. A legacy
    measurement has no aperture terms, so its stored volume is returned.

    Parameters
    ----------
    segmentations : sequence of Segmentation or None
        The spine's segmentation in each frame, in order.
    """
    measurements = [segmentation.current_measurement if segmentation else None for segmentation in segmentations]
    unpooled_volume_px = collect_values(
        (segmentation.measurement if segmentation else None for segmentation in segmentations),
        lambda record: record.unpooled_volume_px,
    )
    total_intensity = collect_values(measurements, lambda record: record.total_intensity)
    efficiency = collect_values(measurements, lambda record: record.aperture_efficiency)
    reference_intensity = collect_values(measurements, lambda record: record.reference_intensity)
    accepted_factor = collect_values(measurements, lambda record: record.accepted_aperture_factor)
    is_drawn = np.array(
        [segmentation is not None and segmentation.source == "drawn" for segmentation in segmentations], bool
    )
    has_volume = np.isfinite(unpooled_volume_px)

    net_intensity = np.array(APERTURE_TERM_SIGNS) @ collect_aperture_terms(measurements)
    corrected_intensity = np.where(has_volume, net_intensity / np.where(efficiency > 0, efficiency, np.nan), np.nan)
    factor = total_intensity / np.where(has_volume, net_intensity, np.nan)
    is_pooled = np.isfinite(corrected_intensity) & ~is_drawn
    if is_pooled.any():
        log_sums = np.log(corrected_intensity[is_pooled])
        log_factors = np.log(total_intensity[is_pooled]) - log_sums
        factor[is_pooled] = np.exp(_smooth_log_factors(log_sums, log_factors)) / efficiency[is_pooled]
    factor = np.where(np.isnan(accepted_factor), factor, accepted_factor)
    volume_px = np.where(np.isnan(net_intensity), unpooled_volume_px, net_intensity * factor / reference_intensity)
    return PooledVolumes(volume_px, net_intensity, factor)


def _smooth_log_factors(log_sums: Array, log_factors: Array) -> Array:
    """Return a robust linear fit (IRLS with Cauchy weights) plus the running median of its residuals."""
    log_sums = log_sums - np.median(log_sums)
    slope = PARAMETERS.slope_mean
    for _ in range(3):
        residuals = log_factors - slope * log_sums
        residuals -= np.median(residuals)
        # σ is also estimated from successive differences, as an unfitted step would inflate the MAD.
        differences = np.abs(np.diff(residuals, prepend=residuals[-1])) / math.sqrt(2)
        sigma = max(1.48 * min(np.median(np.abs(residuals)), np.median(differences)), PARAMETERS.min_residual_sigma)
        weights = 1 / (sigma**2 + residuals**2 / 4)
        centred = log_sums - weights @ log_sums / weights.sum()
        prior_precision = PARAMETERS.slope_sigma**-2
        slope = (weights @ (centred * log_factors) + prior_precision * PARAMETERS.slope_mean) / (
            weights @ centred**2 + prior_precision
        )
        slope = min(max(slope, PARAMETERS.slope_range[0]), PARAMETERS.slope_range[1])
    residuals = log_factors - slope * log_sums
    if len(residuals) < PARAMETERS.median_frame_count:  # too few to distinguish a change from noise
        return np.asarray(slope * log_sums + np.median(residuals))
    return np.asarray(slope * log_sums + ndimage.median_filter(residuals, PARAMETERS.median_frame_count, mode="mirror"))
