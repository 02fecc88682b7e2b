"""The shaft intensity by which a spine's intensity is normalized."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from spinetrace.core.dendrite.tube import Tube
from spinetrace.core.frames.dendrites import REFERENCE_POINT_COUNT, AttachmentPoint
from spinetrace.core.frames.registered_frame import RegisteredFrame
from spinetrace.core.numerics.compiled import Array


class Parameters(NamedTuple):
    """The weights in the least-squares estimate of the local gain."""

    saturated_weight: float = 0.02  # relative to other points, so it matters only where all are saturated
    global_gain_weight: float = 0.05  # relative to a reference segment: it takes over where that is unobserved
    lit_observed_exponent: int = 8  # of a cross-section's observed fraction, so that only whole ones count


PARAMETERS = Parameters()


class ReferenceIntensities:
    """The template's peak intensity at an attachment point, times this frame's gain over the reference segment.

    The first factor is constant and the second is averaged over 8 µm, so neither follows the noise of one frame.

    Parameters
    ----------
    registered_frame : RegisteredFrame
        The frame.
    peak_intensities : sequence of ndarray, optional
        The peak intensity along each shaft in another channel. The default is the tracked channel.
    """

    def __init__(self, registered_frame: RegisteredFrame, peak_intensities: Sequence[Array] | None = None) -> None:
        tubes = registered_frame.full_decomposition.shafts.tubes
        saturated = registered_frame.full_decomposition.saturated
        self._correlations = []
        self._energies = []
        self._blur_variance = registered_frame.blur_variance
        # A band of stimulation light can hide one side of a shaft for many µm, which biases the fit there.
        correction = registered_frame.binned.series.corrector.get_correction(registered_frame.index)
        exponent = PARAMETERS.lit_observed_exponent if correction.lit_rows else 1
        for index, (tube, template_tube) in enumerate(
            zip(tubes, registered_frame.alignment.template.shafts.tubes, strict=True)
        ):
            weights = tube.observed_fraction**exponent * template_tube.brightness.astype(float)
            if saturated is not None:
                weights[sample_along_line(saturated, tube.line)] *= PARAMETERS.saturated_weight
            self._correlations.append(
                weights
                * _compute_profile_match(tube, template_tube)
                * (tube.brightness if peak_intensities is None else peak_intensities[index])
            )
            self._energies.append(weights * template_tube.brightness)
        energy = sum(values.sum() for values in self._energies)
        self._global_gain = sum(values.sum() for values in self._correlations) / energy if energy else np.nan
        self._template_tubes = registered_frame.alignment.template.shafts.tubes
        self._intensities_by_tube = dict[int, Array]()

    def get_intensity(self, attachment: AttachmentPoint) -> float:
        """Return the reference intensity at `attachment`, in grey values."""
        if attachment.tube_index not in self._intensities_by_tube:
            self._intensities_by_tube[attachment.tube_index] = self._compute_tube_intensities(attachment.tube_index)
        return float(self._intensities_by_tube[attachment.tube_index][attachment.point_index])

    def _compute_tube_intensities(self, index: int) -> Array:
        """Return the reference intensity at every point of one shaft."""
        template_tube = self._template_tubes[index]
        template_intensity = template_tube.smoothed_brightness
        weights = PARAMETERS.global_gain_weight * template_tube.brightness.astype(float) ** 2
        terms = [
            self._correlations[index] + weights * self._global_gain,
            self._energies[index] + weights,
            template_tube.equivalent_width,
            np.ones(len(template_intensity)),
        ]
        correlation, energy, width, count = ndimage.uniform_filter1d(terms, REFERENCE_POINT_COUNT, mode="constant")
        # Blur moves intensity outside the matched filter. The σ² of both filter and profile is width² / 2π.
        variance_ratio = 1 + np.maximum(self._blur_variance * np.pi * (count / width) ** 2, -0.25)
        return np.asarray(template_intensity * correlation / energy * np.sqrt(variance_ratio))


def sample_along_line(image: Array, line: Array) -> Array:
    """Return the value of the nearest pixel at each point, shape (n,).

    Parameters
    ----------
    image : ndarray, shape (height, width)
        Points outside it take the value at its border.
    line : ndarray, shape (n, 2)
        The y and x, in pixels of `image`.
    """
    rows, columns = line.round().astype(int).clip(0, np.subtract(image.shape, 1)).T
    return np.asarray(image[rows, columns])


def _compute_profile_match(tube: Tube, template_tube: Tube) -> Array:
    """Return the amplitude of the template's profile in `tube`. A matched filter is less noisy than the peak."""
    width_ratios = tube.width / template_tube.width
    offsets = np.arange(len(template_tube.profile))
    mean_ratio = float(width_ratios.mean())
    weights = template_tube.profile * np.minimum(offsets + 0.5, 1)
    amplitude = weights @ np.interp(offsets / mean_ratio, offsets, tube.profile) / (weights @ template_tube.profile)
    return np.asarray(amplitude * np.sqrt(width_ratios / mean_ratio))
