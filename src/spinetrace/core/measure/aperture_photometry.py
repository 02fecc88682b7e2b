"""Gaussian-weighted sums of the intensity at spine heads, from which volumes are computed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spinetrace.core.frames.registered_frame import RegisteredFrame
from spinetrace.core.frames.slab_decomposition import SlabDecomposition
from spinetrace.core.image.grid import MICRON
from spinetrace.core.image.measurement_records import ApertureTerms
from spinetrace.core.image.segmentation import Segmentation
from spinetrace.core.measure.reference import ReferenceIntensities, sample_along_line
from spinetrace.core.measure.total_photometry import TotalPhotometry
from spinetrace.core.numerics.blur import compute_local_mean
from spinetrace.core.numerics.compiled import Array, jit
from spinetrace.core.numerics.imaging import contains_point, sample_bilinear
from spinetrace.core.numerics.patch import Patch


class Parameters(NamedTuple):
    """The widths of the aperture and of heads, and the error of the shaft model."""

    weight_sigma_grid: float = 0.3 * MICRON  # about that of a head, which minimizes the noise
    head_sigma_grid: float = 0.265 * MICRON  # of a typical head, including blur
    neighbour_sigma_grid: float = 0.3 * MICRON  # of a broad head
    relative_shaft_error: float = 0.012  # of the shaft's intensity under a spine
    shaft_smoothing_sigma_grid: float = 1.5 * MICRON  # for the shaft's intensity in another channel


PARAMETERS = Parameters()
_APERTURE_RADIUS_GRID = round(3 * PARAMETERS.weight_sigma_grid)


@jit
def _compute_head_weights(
    head_grid: Array, observed: Array, profile: Array, top: int, left: int
) -> tuple[Array, int, int, float]:
    """Return Gaussian weights, their top and left, and the observed fraction of the weighted `profile`.

    The width is the same in every frame, so the weights cannot adapt to noise.
    """
    first_y, first_x = round(head_grid[0]) - _APERTURE_RADIUS_GRID, round(head_grid[1]) - _APERTURE_RADIUS_GRID
    observed_sum = 0.0
    full_sum = 1e-30
    weights = np.zeros((2 * _APERTURE_RADIUS_GRID + 1, 2 * _APERTURE_RADIUS_GRID + 1), np.float32)
    for y in range(first_y, first_y + len(weights)):
        for x in range(first_x, first_x + len(weights)):
            weight = math.exp(
                -0.5 * ((y - head_grid[0]) ** 2 + (x - head_grid[1]) ** 2) / PARAMETERS.weight_sigma_grid**2
            )
            intensity = (
                weight * profile[y - top, x - left] if contains_point(profile, float(y - top), float(x - left)) else 0.0
            )
            full_sum += intensity
            if contains_point(observed, float(y), float(x)) and observed[y, x]:
                weights[y - first_y, x - first_x] = weight
                observed_sum += intensity
    return weights, first_y, first_x, observed_sum / full_sum


@jit
def _compute_weighted_sums(
    weights: Array,
    top: int,
    left: int,
    signal: Array,
    background: Array,
    shaft: Array,
    clipped: Array,
    dark_variance: float,
    gain: float,
) -> tuple[float, float, float, float, float]:
    """Return the weighted sum of each of the four maps, and the variance of the sum of `signal`."""
    signal_sum = background_sum = shaft_sum = clipped_sum = variance = 0.0
    for y in range(max(top, 0), min(top + weights.shape[0], signal.shape[0])):
        for x in range(max(left, 0), min(left + weights.shape[1], signal.shape[1])):
            weight = weights[y - top, x - left]
            signal_sum += weight * signal[y, x]
            background_sum += weight * background[y, x]
            shaft_sum += weight * shaft[y, x]
            clipped_sum += weight * clipped[y, x]
            variance += weight * weight * (dark_variance + gain * signal[y, x])
    return signal_sum, background_sum, shaft_sum, clipped_sum, max(variance, 0.0)


def compute_blur_attenuation(blur_variance: float) -> float:
    """Return the factor σ²/(σ² + `blur_variance`) on a head's sum, where σ² is that of the weights plus the head.

    Parameters
    ----------
    blur_variance : float
        The frame's blur in excess of the template's, in grid pixels². Negative for a sharper frame.
    """
    variance = PARAMETERS.weight_sigma_grid**2 + PARAMETERS.head_sigma_grid**2
    return variance / (variance + max(blur_variance, -0.25 * variance))


class ApertureSum(NamedTuple):
    """The weighted sum at one spine's head.

    Attributes
    ----------
    weights : Patch
        The aperture on the working grid. 0 on missing pixels.
    terms : ApertureTerms
        The components of the sum.
    net_intensity, standard_error : float
        The spine's own weighted intensity, and its σ.
    profile_fraction : float
        The fraction of the spine's profile that the weights capture.
    neighbour_fractions : dict of int to float
        The same for the profile of each neighbour.
    observed_fraction : float
        The captured fraction, relative to its value with no missing pixels.
    """

    weights: Patch
    terms: ApertureTerms
    net_intensity: float
    standard_error: float
    profile_fraction: float
    neighbour_fractions: dict[int, float]
    observed_fraction: float


class AperturePhotometry:
    """The weighted sums in one slab, in grey values times grid pixels.

    Parameters
    ----------
    slab : SlabDecomposition
        The slab that contains the spines.
    photometry : TotalPhotometry
        The profiles and total intensities of the spines in the slab.
    """

    def __init__(self, slab: SlabDecomposition, photometry: TotalPhotometry) -> None:
        self._slab = slab
        self._photometry = photometry

    def compute_sum(self, spine: int, segmentation: Segmentation) -> ApertureSum:
        """Sum the intensity at a spine's head, and subtract that of the shaft and the neighbours.

        Parameters
        ----------
        spine : int
            The spine's number.
        segmentation : Segmentation
            If it was drawn, the weights follow its mask. Otherwise they are a fixed Gaussian.
        """
        slab = self._slab
        photometry = self._photometry
        profile = photometry.profiles[spine]
        values, top, left, observed_fraction = _compute_head_weights(
            photometry.head_positions_grid[spine], slab.observed, profile.values, profile.top, profile.left
        )
        weights = photometry.aperture_weights[spine] if segmentation.source == "drawn" else Patch(top, left, values)
        maps = slab.signal, slab.background, slab.shafts.intensity, photometry.clipped_intensity
        signal, background, shaft, clipped, variance = _compute_weighted_sums(
            weights.values, weights.top, weights.left, *maps, *slab.noise
        )
        crosstalk = {
            neighbour: self._compute_crosstalk(weights, spine, neighbour) for neighbour in photometry.neighbours[spine]
        }
        profile_fraction = weights.compute_dot_product(profile.values, profile.top, profile.left)
        neighbours = sum(photometry.total_intensities[number] * fraction for number, fraction in crosstalk.items())
        terms = ApertureTerms(signal + background, clipped, background, shaft, neighbours)
        error = math.sqrt(variance + (PARAMETERS.relative_shaft_error * shaft) ** 2)
        net_intensity = signal + clipped - shaft - neighbours
        return ApertureSum(weights, terms, net_intensity, error, profile_fraction, crosstalk, observed_fraction)

    def _compute_crosstalk(self, weights: Patch, spine: int, neighbour: int) -> float:
        """Return the fraction of a neighbour's intensity under `weights`, limited to what its head could contribute.

        Its mask is less reliable than its position: a neck or a swelling in it may cross this spine.
        """
        profile = self._photometry.profiles[neighbour]
        heads_grid = self._photometry.head_positions_grid
        variance = PARAMETERS.weight_sigma_grid**2 + PARAMETERS.neighbour_sigma_grid**2
        max_fraction = (
            PARAMETERS.weight_sigma_grid**2
            / variance
            * math.exp(-0.5 * math.dist(heads_grid[spine], heads_grid[neighbour]) ** 2 / variance)
        )
        return min(weights.compute_dot_product(profile.values, profile.top, profile.left), max_fraction)


class ChannelPhotometry:
    """Measures another channel through the same weights. The shaft keeps its shape, with a locally fitted gain.

    Parameters
    ----------
    registered_frame : RegisteredFrame
        The frame.
    z_slices : float
        A depth within the slab.
    channel : int
        The number of the channel.
    photometry : TotalPhotometry
        The profiles and total intensities of the spines in the slab.
    """

    def __init__(
        self, registered_frame: RegisteredFrame, z_slices: float, channel: int, photometry: TotalPhotometry
    ) -> None:
        slab = registered_frame.get_slab(z_slices)
        signal, shaft_gain = _compute_signal_and_shaft_gain(registered_frame, slab, channel, z_slices)
        residual_image = signal - shaft_gain * slab.shafts.intensity * slab.observed
        self._residual_image = residual_image
        self._total_intensities = photometry.compute_total_intensities(residual_image)
        if registered_frame.is_stack:
            shaft_gain = _compute_signal_and_shaft_gain(
                registered_frame, registered_frame.full_decomposition, channel, None
            )[1]
        peak_intensities: Sequence[Array] = [
            tube.brightness * sample_along_line(shaft_gain, tube.line)
            for tube in registered_frame.full_decomposition.shafts.tubes
        ]
        self.reference_intensities = ReferenceIntensities(registered_frame, peak_intensities)

    def compute_net_intensity(self, aperture_sum: ApertureSum) -> float:
        """Return this channel's sum under the weights of `aperture_sum`, minus the shaft and the neighbours."""
        return aperture_sum.weights.compute_dot_product(self._residual_image) - sum(
            fraction * self._total_intensities[neighbour]
            for neighbour, fraction in aperture_sum.neighbour_fractions.items()
        )


def _compute_signal_and_shaft_gain(
    registered_frame: RegisteredFrame, slab: SlabDecomposition, channel: int, z_slices: float | None
) -> tuple[Array, Array]:
    """Return a channel's signal, and the local ratio of its shaft intensity to that of the tracked channel."""
    signal = registered_frame.binned.compute_channel_signal(channel, z_slices, slab.observed > 0)
    shaft = slab.shafts.intensity
    shaft_weights = (slab.shafts.clearance < 0) * slab.observed * shaft
    ratio = signal / (shaft + np.float32(1e-20)) * (shaft_weights > 0)
    return signal, compute_local_mean(ratio, shaft_weights**2, PARAMETERS.shaft_smoothing_sigma_grid)


def compute_mask_sums(
    registered_frame: RegisteredFrame, z_slices: float, segmentation: Segmentation, head_grid: Array
) -> tuple[float, float]:
    """Return the sum of the raw pixel values inside a spine's label, and the background of as many pixels.

    Parameters
    ----------
    registered_frame : RegisteredFrame
        The frame.
    z_slices : float
        A depth within the slab that provides the background.
    segmentation : Segmentation
        In a z-stack, all slices of its 3D label are summed.
    head_grid : ndarray, shape (2,)
        The y and x at which the background is sampled.
    """
    binned = registered_frame.binned
    mask_sum = 0.0
    pixel_count = 0
    for index in segmentation.depth.slices if segmentation.depth else (0,):
        if mask := segmentation.get_slice_mask(index):
            values = mask.crop_image(binned.source_planes[index])[mask.values]
            mask_sum += float(values.sum(dtype=float))
            pixel_count += len(values)
    background = sample_bilinear(registered_frame.get_slab(z_slices).background, head_grid[0], head_grid[1])
    return mask_sum, pixel_count * background / binned.get_slab_thickness(z_slices)
