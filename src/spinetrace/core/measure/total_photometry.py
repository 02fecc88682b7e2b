"""The total intensity of each spine, from its mask and a single frame."""

import math
from collections.abc import Mapping

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from spinetrace.core.frames.slab_decomposition import SlabDecomposition
from spinetrace.core.image.blobs import render_blobs
from spinetrace.core.image.grid import MICRON, Grid
from spinetrace.core.image.segmentation import Segmentation
from spinetrace.core.measure.saturation import estimate_clipped_intensity
from spinetrace.core.numerics.blur import blur_image
from spinetrace.core.numerics.compiled import Array, jit
from spinetrace.core.numerics.imaging import find_signed_max
from spinetrace.core.numerics.patch import Patch, find_overlapping_patches

_MARGIN_GRID = round(0.5 * MICRON)
_EDGE_FRACTION = 0.2  # of a spine's peak


class TotalPhotometry:
    """The total intensity of each spine on the working grid, corrected for missing and saturated pixels.

    A mask defines a domed, blurred intensity profile, whose amplitude is estimated from a weighted sum of the pixels.
    For a bright spine the weights are nearly uniform and extend beyond the mask, so the result depends little on how
    tight the mask is. For a dim spine they follow the profile, which suppresses noise. Overlapping spines are solved
    for jointly, as a sparse linear system.

    Parameters
    ----------
    slab : SlabDecomposition
        The slab that contains the spines.
    grid : Grid
        The working grid of the series.
    segmentations : mapping of int to Segmentation
        By spine. Those without a mask are ignored; at least one must have a mask.
    blur_sigma_grid : float
        The σ of the Gaussian that blurs each profile.

    Attributes
    ----------
    head_positions_grid : dict of int to ndarray, shape (2,)
        The y and x of each head.
    clipped_intensity : ndarray, shape (height, width)
        The estimated intensity above the saturation level.
    aperture_weights, profiles : dict of int to Patch
        Each profile sums to 1.
    neighbours : dict of int to list of int
        The spines whose patches overlap.
    total_intensities : dict of int to float
        In grey values times grid pixels.
    overlap_fractions : dict of int to float
        The neighbours' profiles within each spine's aperture, relative to its own profile.
    """

    def __init__(
        self, slab: SlabDecomposition, grid: Grid, segmentations: Mapping[int, Segmentation], blur_sigma_grid: float
    ) -> None:
        coverages = {
            spine: grid.compute_coverage(segmentation.mask, _MARGIN_GRID)
            for spine, segmentation in segmentations.items()
            if segmentation.mask
        }
        self.head_positions_grid = {spine: grid.to_grid(segmentations[spine].position.yx_px) for spine in coverages}
        residual_image = slab.residual_image
        self.clipped_intensity = np.zeros_like(slab.residual_image)
        if slab.saturated is not None:
            for spine, coverage in coverages.items():
                estimate_clipped_intensity(slab, coverage, self.head_positions_grid[spine]).add_to(
                    self.clipped_intensity
                )
            residual_image = residual_image + self.clipped_intensity
        self._raw_profiles = [
            _estimate_profile(coverage, slab, residual_image, blur_sigma_grid) for coverage in coverages.values()
        ]
        self._profile_sums = np.array([profile.values.sum(dtype=float) + 1e-30 for profile in self._raw_profiles])
        profile_image = self._render_profiles(self._profile_sums)
        pixels = slab.blobs[:, :2].astype(int)
        blob_image = render_blobs(slab.blobs[profile_image[pixels[:, 0], pixels[:, 1]] < 0.06], *profile_image.shape)
        maps = residual_image, slab.shafts.intensity, slab.observed, blob_image, profile_image
        entries = []
        sums = np.zeros(len(coverages))
        spines = list(coverages)
        self.aperture_weights: dict[int, Patch] = {}
        self.neighbours: dict[int, list[int]] = {}
        neighbour_indices = find_overlapping_patches(self._raw_profiles)
        for row, (spine, profile, neighbours) in enumerate(
            zip(spines, self._raw_profiles, neighbour_indices, strict=True)
        ):
            weights, sums[row] = _compute_aperture(
                profile.values, profile.top, profile.left, *maps, slab.noise.dark_variance
            )
            self.aperture_weights[spine] = Patch(profile.top, profile.left, weights)
            self.neighbours[spine] = [spines[column] for column in neighbours if column != row]
            for column in neighbours:
                neighbour = self._raw_profiles[column]
                overlap = self.aperture_weights[spine].compute_dot_product(
                    neighbour.values, neighbour.top, neighbour.left
                )
                entries.append((row, column, overlap + 1e-6 * (row == column)))
        rows, columns, overlaps = zip(*entries, strict=True)
        self._solve = splu(sparse.csc_array((overlaps, (rows, columns)))).solve
        self.total_intensities = dict(
            zip(coverages, np.maximum(self._profile_sums * self._solve(sums), 0).tolist(), strict=True)
        )
        self.profiles = {
            spine: profile.scale_values(1 / profile_sum)
            for spine, profile, profile_sum in zip(coverages, self._raw_profiles, self._profile_sums, strict=True)
        }
        is_diagonal = np.equal(rows, columns)
        diagonal_sums = np.bincount(rows, np.where(is_diagonal, overlaps, 0))
        off_diagonal_sums = np.bincount(rows, np.where(~is_diagonal, overlaps, 0))
        self.overlap_fractions = dict(zip(coverages, (off_diagonal_sums / diagonal_sums).tolist(), strict=True))

    def compute_total_intensities(self, residual_image: Array) -> dict[int, float]:
        """Return the total intensity of each spine in another channel, through the same apertures.

        Parameters
        ----------
        residual_image : ndarray, shape (height, width)
            That channel on the working grid, minus background and shafts.
        """
        sums = [aperture.compute_dot_product(residual_image) for aperture in self.aperture_weights.values()]
        return dict(
            zip(self.total_intensities, (self._profile_sums * self._solve(np.array(sums))).tolist(), strict=True)
        )

    def render_intensity(self, total_intensities: Mapping[int, float]) -> Array:
        """Return the modelled image of the spines on the working grid.

        Parameters
        ----------
        total_intensities : mapping of int to float
            By spine. A spine that is omitted contributes nothing.
        """
        return self._render_profiles(np.array([total_intensities.get(spine, 0) for spine in self.total_intensities]))

    def _render_profiles(self, total_intensities: Array) -> Array:
        intensity = np.zeros_like(self.clipped_intensity)
        for profile, amplitude in zip(
            self._raw_profiles, (total_intensities / self._profile_sums).tolist(), strict=True
        ):
            profile.add_to(intensity, amplitude)
        return intensity


def _estimate_profile(coverage: Patch, slab: SlabDecomposition, residual_image: Array, blur_sigma_grid: float) -> Patch:
    """Return a spine's unnormalized profile.

    Where the signal-to-noise ratio is high, the image locates the edge and the mask only selects the structure.
    """
    support = _blend_support(
        coverage.values,
        blur_image(coverage.values, 0.15 * MICRON),
        blur_image(coverage.crop_image(residual_image), 0.1 * MICRON),
        coverage.crop_image(slab.shafts.clearance, fill_value=9),
        slab.noise.dark_variance,
    )
    return Patch(coverage.top, coverage.left, blur_image(support * blur_image(support, 0.2 * MICRON), blur_sigma_grid))


@jit
def _blend_support(
    coverage: Array, blurred_coverage: Array, smoothed: Array, clearance: Array, dark_variance: float
) -> Array:
    """Return the mean of the mask and of the thresholded image, weighted by the signal-to-noise ratio."""
    rows, columns = coverage.shape
    peak = 1e-30
    for y in range(rows):
        for x in range(columns):
            peak = max(peak, np.float64(smoothed[y, x] * coverage[y, x]))
    data_weight = 0.8 / (1 + 30 * dark_variance / peak**2)
    support = np.empty(coverage.shape, np.float32)
    for y in range(rows):
        for x in range(columns):
            edge_mask = min(max((smoothed[y, x] / peak - _EDGE_FRACTION) / 0.2 + 0.5, 0.0), 1.0)
            edge_mask *= min(blurred_coverage[y, x] / 0.15, 1.0)
            distance = np.float64(clearance[y, x])
            weight = data_weight * min(max(distance / 3, 0.0), 1.0)
            support[y, x] = (weight * edge_mask + (1 - weight) * coverage[y, x]) * min(max(distance, 0.1), 1.0)
    return support


@jit
def _compute_aperture(
    profile: Array,
    top: int,
    left: int,
    residual_image: Array,
    shaft: Array,
    observed: Array,
    blob_image: Array,
    profile_image: Array,
    dark_variance: float,
) -> tuple[Array, float]:
    """Return Wiener-like weights for one spine, and the weighted sum of the residual image minus the blobs."""
    rows = range(max(top, 0), min(top + profile.shape[0], residual_image.shape[0]))
    columns = range(max(left, 0), min(left + profile.shape[1], residual_image.shape[1]))
    correlation = energy = 1e-12
    for y in rows:
        for x in columns:
            correlation += profile[y - top, x - left] * observed[y, x] * (residual_image[y, x] - blob_image[y, x])
            energy += profile[y - top, x - left] ** 2 * observed[y, x]
    amplitude = max(correlation / energy, math.sqrt(dark_variance))
    noise_floor = 3 * math.sqrt(dark_variance) + 0.1 * amplitude * find_signed_max(profile, 1.0)
    weights = np.zeros(profile.shape, np.float32)
    weighted_sum = 0.0
    for y in rows:
        for x in columns:
            spine_intensity = amplitude * profile[y - top, x - left]
            interference = (
                0.5 * max(amplitude * profile_image[y, x] - spine_intensity, 0.0) + shaft[y, x] + 2 * blob_image[y, x]
            )
            weight = weights[y - top, x - left] = (
                observed[y, x] * spine_intensity / (spine_intensity + noise_floor + interference)
            )
            weighted_sum += weight * (residual_image[y, x] - blob_image[y, x])
    return weights, weighted_sum
