"""An object's intensity model, and the data term that follows from it.

Intensities are mapped to "membership", which averages 1 on the object and 0 on its background.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from spinetrace.core.levelset.chan_vese import ChanVese, Clutter, Optics, apply_precision
from spinetrace.core.numerics.blur import blur_image, compute_local_mean
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch

CLUTTER_SCALE = 2.5
"""σ in grid pixels of the spatially correlated component of the noise."""
_BIN_COUNT = 48
_MAX_SAMPLE_COUNT = 3000


class Parameters(NamedTuple):
    """Lengths are in grid pixels, and intensities and variances are in units of membership."""

    background_radius: float = 7.0  # from the outline, within which the background is sampled
    edge_fraction: float = 0.3  # of a thin object's depth: the band about the outline that neither sample includes
    model_variance: float = 2.5  # per pixel, that no shape explains
    prior_free_model_variance: float = 0.4  # lower for plain Chan-Vese, whose data term competes with no prior
    initial_clutter_variance: float = 5.0  # before any curve has been fitted
    min_clutter_variance: float = 1.0
    histogram_sigma_bins: float = 1.5
    min_histogram_gain: float = 1.2  # in precision, that histograms need over two means to be used
    overfit_penalty: float = 0.4  # subtracted from their precision, times the number of bins per sample
    smoothed_noise_sigma: float = 0.17  # that remains in `MembershipEvidence.smoothed_membership`
    smoothing_sigma_range: tuple[float, float] = (0.7, 5.0)  # of the blur that achieves it
    min_occlusion_sigma: float = 1.5  # of the blur that detects occlusion: a thinner gap is a misplaced edge
    occluded_deficit_fraction: float = 0.65  # of the locally expected membership, that an occluded region lacks
    min_occluded_deficit: float = 0.35  # the same, in absolute terms
    occlusion_margin: float = 5.0  # about an occluded region, within which background is occluded too
    max_background_membership: float = 0.4  # defines that background
    occluded_cost_fraction: float = 0.12  # of the cost that the residual would have without occlusion
    occlusion_cost: float = 3.0  # log odds against any occlusion
    max_edge_shift: float = 2.0  # by which a noise-free image may move an edge
    edge_noise_slope: float = 4.0  # the rate at which that shift falls with the variance
    edge_blur_sigma: float = 0.6


PARAMETERS = Parameters()


@dataclass(frozen=True)
class ObservedImage:
    """One frame on the working grid, or a window of it.

    Attributes
    ----------
    image : Patch
        float32 intensities.
    observed : (height, width) ndarray of float32
        Each pixel's weight: 0 if it is missing or belongs to another object.
    """

    image: Patch
    observed: Array

    def crop_window(self, box: Patch) -> ObservedImage:
        """Return the window that `box` covers. Pixels outside the image are missing."""
        observed = box.crop_image(self.observed, self.image.top, self.image.left)
        return ObservedImage(Patch(box.top, box.left, box.crop_patch(self.image)), observed)


@dataclass(frozen=True, eq=False)
class AppearanceModel:
    """Samples of the intensities of an object and its background, which define the map to membership.

    Attributes
    ----------
    foreground_samples, background_samples : (n,) ndarray
        Intensities inside the object, and around it.
    uses_means_only : bool
        Use the two means alone (Chan and Vese, 2001), never the histograms.
    clutter_variance : float
        Power of the membership's spatially correlated residual, on the scale of `variance`.
    """

    foreground_samples: Array
    background_samples: Array
    uses_means_only: bool
    clutter_variance: float = PARAMETERS.initial_clutter_variance

    @classmethod
    def from_image(
        cls, window: ObservedImage, distance: Array, uses_means_only: bool, weights: Array | None = None
    ) -> AppearanceModel | None:
        """Sample the intensities on both sides of a curve.

        Parameters
        ----------
        window : ObservedImage
            The image about the object.
        distance : (height, width) ndarray
            φ on `window`'s pixels.
        uses_means_only : bool
            Use the plain Chan-Vese model, with no histograms and no clutter.
        weights : (height, width) ndarray, optional
            Replaces `window.observed`.

        Returns
        -------
        AppearanceModel or None
            None if either side has fewer than 4 observed pixels.
        """
        intensities = window.image.values
        is_observed = (window.observed if weights is None else weights) > 0.5
        is_near = is_observed & (distance < PARAMETERS.background_radius)
        edge_width = min(0.5, -PARAMETERS.edge_fraction * distance.min())
        foreground = intensities[is_observed & (distance < -edge_width)]
        background = intensities[is_near & (distance > edge_width)]
        if min(len(foreground), len(background)) < 4:
            return None
        appearance = cls(foreground, background, uses_means_only, 0.0)
        is_sampled = is_near & (np.abs(distance) > 1)
        if uses_means_only or not is_sampled.any():
            return appearance
        residual = (appearance.compute_membership(intensities) - (distance < 0)) * is_sampled
        smoothed_residual = blur_image(residual, CLUTTER_SCALE)
        power = 4 * math.pi * CLUTTER_SCALE**2 * float((smoothed_residual**2).sum() / is_sampled.sum())
        clutter_variance = max(power - appearance.variance, 0) + PARAMETERS.min_clutter_variance
        return replace(appearance, clutter_variance=clutter_variance)

    def merge_samples(self, earlier: AppearanceModel) -> AppearanceModel:
        """Return a model with about as many samples again from `earlier`, which acts as the intensity prior."""
        return replace(
            self,
            foreground_samples=_concatenate_samples(self.foreground_samples, earlier.foreground_samples),
            background_samples=_concatenate_samples(self.background_samples, earlier.background_samples),
        )

    def rescale_intensities(self, gain: float, offset: float) -> AppearanceModel:
        """Return a model whose samples are multiplied by `gain`, then shifted by `offset`."""
        return replace(
            self,
            foreground_samples=self.foreground_samples * gain + offset,
            background_samples=self.background_samples * gain + offset,
        )

    @property
    def variance(self) -> float:
        """The variance of one pixel's membership."""
        return self._lookup_table.variance

    def compute_membership(self, image: Array) -> Array:
        """Map intensities to membership.

        Parameters
        ----------
        image : ndarray
            Intensities, in any shape.

        Returns
        -------
        ndarray of float32
            On average 1 on the object and 0 on its background.
        """
        table = self._lookup_table
        return np.asarray(np.interp(image, table.intensities, table.memberships), np.float32)

    @cached_property
    def _lookup_table(self) -> _LookupTable:
        """Linear, as in Chan-Vese, or from histograms, which suit a background both darker and brighter."""
        low, high = np.percentile(np.r_[self.foreground_samples, self.background_samples], [0.2, 99.8])
        bin_edges = np.linspace(low, max(high, low + 1e-6 * (abs(low) + 1e-20)), _BIN_COUNT + 1)
        bin_centres = (bin_edges[1:] + bin_edges[:-1]) / 2
        foreground, background = (
            np.histogram(np.clip(samples, low, high), bin_edges)[0] / len(samples)
            for samples in (self.foreground_samples, self.background_samples)
        )

        def build_table(scores: Array) -> _LookupTable:
            memberships = (scores - background @ scores) / ((foreground - background) @ scores + 1e-12)
            variance = float(foreground @ (memberships - 1) ** 2 + background @ memberships**2) / 2
            return _LookupTable(bin_centres, memberships, variance)

        linear_table = build_table(np.arange(_BIN_COUNT, dtype=float))
        histograms = ndimage.gaussian_filter1d(np.stack([foreground, background]), PARAMETERS.histogram_sigma_bins)
        histogram_table = build_table((histograms[0] + 1e-4) / (histograms.sum(0) + 4e-4))
        sample_count = min(len(self.foreground_samples), len(self.background_samples))
        penalty = PARAMETERS.overfit_penalty * _BIN_COUNT / sample_count
        histogram_precision = 1 / (histogram_table.variance + 0.01) - penalty
        is_better = histogram_precision > PARAMETERS.min_histogram_gain / (linear_table.variance + 0.01)
        return histogram_table if is_better and not self.uses_means_only else linear_table


class _LookupTable(NamedTuple):
    """A piecewise linear map from intensity to membership, and the variance of one pixel's membership under it."""

    intensities: Array
    memberships: Array
    variance: float


@dataclass(frozen=True)
class MembershipEvidence:
    """A window of a frame, under one object's appearance model.

    Attributes
    ----------
    membership : Patch
        float32, on the working grid.
    weights : (height, width) ndarray of float32
        Each pixel's precision. 0 if it is missing.
    smoothed_membership : (height, width) ndarray
        The membership, blurred as much as its noise requires.
    smoothing_sigma : float
        Of that blur, in grid pixels.
    clutter_fraction : float
        The fraction of the variance that is spatially correlated. See `Clutter`.
    """

    membership: Patch
    weights: Array
    smoothed_membership: Array
    smoothing_sigma: float
    clutter_fraction: float

    @classmethod
    def from_image(cls, window: ObservedImage, appearance: AppearanceModel) -> MembershipEvidence:
        """Apply an appearance model to an image.

        Parameters
        ----------
        window : ObservedImage
            The image about the object.
        appearance : AppearanceModel
            Gives the membership and its variance.

        Returns
        -------
        MembershipEvidence
        """
        image = window.image
        membership = appearance.compute_membership(image.values) * (window.observed > 0)
        required_sigma = math.sqrt(appearance.variance / (4 * math.pi)) / PARAMETERS.smoothed_noise_sigma
        smoothing_sigma = float(np.clip(required_sigma, *PARAMETERS.smoothing_sigma_range))
        clutter_variance = appearance.clutter_variance
        model_variance = PARAMETERS.model_variance if clutter_variance else PARAMETERS.prior_free_model_variance
        weights = window.observed / np.float32(appearance.variance + model_variance)
        clutter_fraction = clutter_variance / (clutter_variance + appearance.variance + PARAMETERS.model_variance)
        smoothed = compute_local_mean(membership, window.observed, smoothing_sigma)
        return cls(Patch(image.top, image.left, membership), weights, smoothed, smoothing_sigma, clutter_fraction)

    @classmethod
    def from_signed_distance(cls, distance: Patch) -> MembershipEvidence:
        """Return noise-free evidence for the shape whose φ, in grid pixels, is `distance`."""
        inside = np.clip(0.5 - distance.values, 0, 1)
        return cls(Patch(distance.top, distance.left, inside), np.ones_like(inside), inside, 1.0, 0.0)

    def build_data_term(self, occluded: Array | bool = False) -> ChanVese:
        """Build the region term on the membership.

        Parameters
        ----------
        occluded : (height, width) ndarray of bool, or False
            Pixels to ignore.

        Returns
        -------
        ChanVese
        """
        weights = self.weights * ~np.asarray(occluded)
        clutter = Clutter(float(self.clutter_fraction), CLUTTER_SCALE)
        weighted_image = apply_precision(self.membership.values, weights, *clutter)
        return ChanVese(weights, weighted_image, (self.membership.top, self.membership.left), Optics(), clutter)

    def find_occluded_region(self, distance: Array) -> Array:
        """Find the largest thick region inside a curve that resembles background, and the background near it.

        Parameters
        ----------
        distance : (height, width) ndarray
            The curve's φ on this window.

        Returns
        -------
        (height, width) ndarray of bool
        """
        inside = ((distance < 0) & (self.weights > 0)).astype(np.float32)
        sigma = max(self.smoothing_sigma, PARAMETERS.min_occlusion_sigma)
        coverage = blur_image(inside, sigma)
        deficit = blur_image(inside * (1 - self.membership.values), sigma)
        is_deficient = (inside > 0) & (deficit > PARAMETERS.occluded_deficit_fraction * coverage)
        is_deficient &= deficit > PARAMETERS.min_occluded_deficit
        if not is_deficient.any():
            return is_deficient
        labels, _ = ndimage.label(is_deficient)
        core = labels == 1 + np.bincount(labels.ravel())[1:].argmax()  # one occluder is more probable than several
        is_near = ndimage.distance_transform_edt(~core) < PARAMETERS.occlusion_margin
        return np.asarray(core | (is_near & (self.smoothed_membership < PARAMETERS.max_background_membership)))

    def compute_occlusion_cost(self, distance: Array, occluded: Array) -> float:
        """Compute the energy of an occlusion: its −log prior, less the evidence that its pixels would have given.

        Parameters
        ----------
        distance : (height, width) ndarray
            The curve's φ on this window.
        occluded : (height, width) ndarray of bool
            The occluded pixels.

        Returns
        -------
        float
        """
        occluded_weight = (self.weights * (occluded & (distance < 0))).sum()
        area_cost = PARAMETERS.occluded_cost_fraction * 0.5 * occluded_weight
        return float(area_cost + PARAMETERS.occlusion_cost * occluded.any())

    def compute_edge_correction(self, occluded: Array, appearance: AppearanceModel) -> Array:
        """Compute an offset to φ for edges that a low-noise image shows, and that the shape space cannot represent.

        Parameters
        ----------
        occluded : (height, width) ndarray of bool
            Pixels to ignore.
        appearance : AppearanceModel
            Its variances limit the offset.

        Returns
        -------
        (height, width) ndarray of float32
            In grid pixels.
        """
        variance = appearance.variance + 0.5 * max(appearance.clutter_variance - PARAMETERS.min_clutter_variance, 0)
        max_shift = PARAMETERS.max_edge_shift / (1 + PARAMETERS.edge_noise_slope * variance)
        force = (self.weights > 0) * ~occluded * (1 - 2 * self.membership.values)
        return np.asarray(np.float32(max_shift) * np.clip(blur_image(force, PARAMETERS.edge_blur_sigma), -1, 1))


def _concatenate_samples(current: Array, earlier: Array) -> Array:
    """Join two sets of samples, subsampling both so that the total stays bounded."""
    earlier_count = max(min(len(current), _MAX_SAMPLE_COUNT), len(earlier) // 2)
    return np.asarray(np.r_[_subsample_values(current, _MAX_SAMPLE_COUNT), _subsample_values(earlier, earlier_count)])


def _subsample_values(values: Array, max_count: int) -> Array:
    return values[:: math.ceil(len(values) / max_count)]
