"""The static component of a series: the robust mean of its registered frames, and the dendrites in that image."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from spinetrace.core.dendrite.cylinder import fit_blur, fit_radius
from spinetrace.core.dendrite.shaft import Shafts, find_shafts
from spinetrace.core.image.binned_frame import Plane
from spinetrace.core.image.grid import MICRON
from spinetrace.core.image.position import Position
from spinetrace.core.image.series import Series
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.imaging import invert_affine, select_quantile, warp_affine
from spinetrace.core.numerics.threads import Threads
from spinetrace.core.registration import matching
from spinetrace.core.registration.focus import compute_blur_basis, estimate_blur_variance
from spinetrace.core.registration.matching import compute_correlation, refine_warp, register_images
from spinetrace.core.registration.registration_image import STRIDE, RegistrationImage
from spinetrace.core.registration.warping import Warp, fit_landmark_warp

Landmarks = Mapping[tuple[int, int], Position]
"""Positions without depth, by landmark number and frame."""
_GAIN_THRESHOLD_FRACTION = 0.15  # of the peak product of two images: pixels above it have signal in both
_MAX_UNCHECKED_BLUR_VARIANCE = (0.2 * MICRON) ** 2  # a larger blur variance is checked in the reverse direction
_MIN_FLASH_FRACTION = 0.5  # of a scan line: more than any growing spine or branch covers
_FLASH_NOISE_SIGMAS = 3.0  # a flash exceeds the expected intensity by this many σ of the noise,
_FLASH_INTENSITY_FRACTION = 0.1  # plus this fraction of the shaft intensity
_MOTION_TOLERANCE = 1.0 * MICRON  # displacement of a dendrite that is not mistaken for a flash


class Alignment(NamedTuple):
    """The registration of one frame to a template.

    Attributes
    ----------
    template : Template
        The reference.
    warp : Warp
        From the template to the frame, in grid pixels.
    correlation : float
        After registration. 0 if registration failed.
    log_gain : float
        Log intensity ratio of the frame to the template, due to bleaching or laser power.
    blur_variance : float
        σ² of the blur in excess of the template, in grid pixels². Negative if the frame is sharper.
    """

    template: Template
    warp: Warp
    correlation: float
    log_gain: float
    blur_variance: float = 0.0


class Template:
    """A reference image of one field of view, with its shafts.

    Parameters
    ----------
    plane : Plane
        The mean of the sample frames.
    warps : mapping of int to Warp
        From `plane` to each sample frame, by frame index.
    landmark_frames : frozenset of int
        The frames that were registered by landmarks, and so are reliable whatever their correlation.
    """

    def __init__(self, plane: Plane, warps: Mapping[int, Warp], landmark_frames: frozenset[int] = frozenset()) -> None:
        self.plane = plane
        self.warps = warps
        self.registration_image = RegistrationImage.from_plane(plane)
        self._landmark_frames = landmark_frames
        self.get_shaft_radius = cache(self._fit_shaft_radius)
        """Returns the radius of a shaft at a relative width of 1, given its index and σ of the PSF."""
        self.drawn_lines: Sequence[Array] = ()
        """Centre lines that the user drew. Set them before the first access to `shafts`."""

    @cached_property
    def shafts(self) -> Shafts:
        """The shafts, traced on first use."""
        return find_shafts(self.plane, self.drawn_lines)

    @cached_property
    def shaft_points(self) -> tuple[KDTree, Array, Array]:
        """A tree of all centre-line points, the tube index of each point, and the index of each tube's first point."""
        lines = [tube.line for tube in self.shafts.tubes]
        counts = np.array([len(line) for line in lines], int)
        return (
            KDTree(np.vstack([np.empty((0, 2)), *lines])),
            np.arange(len(lines)).repeat(counts),
            counts.cumsum() - counts,
        )

    @cached_property
    def edge_radii(self) -> list[float]:
        """The `edge_radius` of each tube."""
        return [tube.edge_radius for tube in self.shafts.tubes]

    @cached_property
    def blur_sigma(self) -> float:
        """σ of the PSF in grid pixels, fitted to the shaft with the highest integrated intensity."""
        return fit_blur(max(self.shafts.tubes, key=lambda tube: tube.brightness.sum()), self.plane.smoothing_sigma)

    def _fit_shaft_radius(self, tube_index: int, blur_sigma: float) -> float:
        return fit_radius(self.shafts.tubes[tube_index], math.hypot(blur_sigma, self.plane.smoothing_sigma))

    def align_frame(self, series: Series, frame: int, plane: Plane, registration_image: RegistrationImage) -> Alignment:
        """Register a frame, starting from the warp of the nearest sample frame.

        Parameters
        ----------
        series : Series
            Determines whether the two frames belong to one imaging session.
        frame : int
            Index of the frame.
        plane : Plane
            The frame's `registration_plane`.
        registration_image : RegistrationImage
            Derived from `plane`.

        Returns
        -------
        Alignment
            With the gain and the blur relative to this template.
        """
        nearest_frame = min(self.warps, key=lambda index: abs(index - frame))
        if nearest_frame == frame:
            warp = self.warps[frame]
            score = max(
                compute_correlation(self.registration_image, registration_image, warp),
                (frame in self._landmark_frames) * matching.PARAMETERS.reliable_correlation,
            )
        else:
            warp, score = register_images(
                self.registration_image,
                registration_image,
                self.warps[nearest_frame],
                series.is_new_session(nearest_frame, frame),
            )
        reference = self.plane.smoothed_signal[::STRIDE, ::STRIDE]
        resampled = warp.resample_image(
            np.where(plane.observed, plane.smoothed_signal, np.nan)[::STRIDE, ::STRIDE].copy(), STRIDE, reference.shape
        )
        return Alignment(
            self, warp, score, _estimate_log_gain(reference, resampled), self._estimate_excess_blur(resampled)
        )

    def _estimate_excess_blur(self, intensity: Array) -> float:
        """Return the blur variance of `intensity`. Misregistration resembles blur in both directions, so it cancels."""
        variance = estimate_blur_variance(self._blur_basis, intensity)
        if variance > _MAX_UNCHECKED_BLUR_VARIANCE:
            variance -= max(estimate_blur_variance(compute_blur_basis(intensity), self._blur_basis[0]), 0)
        return variance

    @cached_property
    def _blur_basis(self) -> Array:
        return compute_blur_basis(np.where(self.plane.observed, self.plane.smoothed_signal, np.nan)[::STRIDE, ::STRIDE])

    def find_flash_rows(self, plane: Plane, alignment: Alignment) -> Array | None:
        """Find the scan lines that are much brighter than the template along most of their length.

        Parameters
        ----------
        plane : Plane
            The frame's `registration_plane`.
        alignment : Alignment
            Its registration to this template.

        Returns
        -------
        (height,) bool or None
            True on those rows, dilated by 2. None if there are none.
        """
        intensity = plane.smoothed_signal[:, ::4]
        gain = math.exp(alignment.log_gain)
        expected = gain * warp_affine(
            self._local_max_intensity, invert_affine(alignment.warp.affine) * [1, 4, 1], intensity.shape, 1e30
        )
        margin = (
            _FLASH_NOISE_SIGMAS * math.sqrt(plane.noise.dark_variance)
            + _FLASH_INTENSITY_FRACTION * gain * self._peak_intensity
        )
        is_flash = (
            np.count_nonzero(intensity > 1.5 * expected + margin, axis=1) > _MIN_FLASH_FRACTION * intensity.shape[1]
        )
        return np.asarray(ndimage.binary_dilation(is_flash, iterations=2)) if is_flash.any() else None

    @cached_property
    def _local_max_intensity(self) -> Array:
        return np.asarray(
            ndimage.maximum_filter(
                np.where(self.plane.observed, self.plane.smoothed_signal, np.float32(1e30)),
                round(2 * _MOTION_TOLERANCE),
            )
        )

    @cached_property
    def _peak_intensity(self) -> float:
        return select_quantile(self.plane.smoothed_signal, 0.99)


def build_templates(
    series: Series, planes: Mapping[int, Plane], landmarks: Landmarks, threads: Threads
) -> list[Template]:
    """Register sample frames in chains, and average each chain into a template.

    Parameters
    ----------
    series : Series
        Gives the grid and the imaging sessions.
    planes : mapping of int to Plane
        The sample frames, by increasing index.
    landmarks : Landmarks
        Corresponding points, which take precedence over correlation.
    threads : Threads
        Runs the registrations.

    Returns
    -------
    list of Template
        One for each field of view, by decreasing number of frames.
    """
    images_by_frame = zip(planes, threads.map(RegistrationImage.from_plane, list(planes.values())), strict=True)
    registration_images = {
        frame: registration_image for frame, registration_image in images_by_frame if registration_image.observed.any()
    }

    @cache
    def register_pair(pair: tuple[int, int]) -> tuple[Warp, float]:
        """Return the warp and the correlation between two frames."""
        return register_images(
            registration_images[pair[0]], registration_images[pair[1]], Warp(np.eye(2, 3)), series.is_new_session(*pair)
        )

    threads.run_tasks(register_pair, list(pairwise(registration_images)))  # fills the cache for the usual case
    chains: list[dict[int, tuple[int, Warp]]] = []
    landmark_frames = set()
    for frame, registration_image in registration_images.items():
        for chain, earlier_frame, pairs in _iterate_match_candidates(chains, frame, landmarks):
            if len(pairs):
                rigid = fit_landmark_warp(series.grid.to_grid(pairs))
                warp = refine_warp(rigid, registration_images[earlier_frame], registration_image)
                score = compute_correlation(registration_images[earlier_frame], registration_image, warp)
                if not score > matching.PARAMETERS.min_correlation:
                    warp = rigid
                landmark_frames |= {earlier_frame, frame}
            else:
                warp, score = register_pair((earlier_frame, frame))
                if not score:
                    continue
            chain[frame] = earlier_frame, warp
            break
        else:
            chains.append({frame: (frame, Warp(np.eye(2, 3)))})
    return [
        _average_chain(chain, planes, registration_images, frozenset(landmark_frames), threads)
        for chain in sorted(chains, key=len, reverse=True)
    ]


def _iterate_match_candidates[Chain: Mapping[int, object]](
    chains: Sequence[Chain], frame: int, landmarks: Landmarks
) -> Iterator[tuple[Chain, int, Array]]:
    """Yield (chain, earlier frame, landmark pairs): first the frames with common landmarks, then the latest."""
    for chain in chains:
        for earlier_frame in sorted(chain, reverse=True):
            numbers = [
                number
                for number, landmark_frame in landmarks
                if landmark_frame == earlier_frame and (number, frame) in landmarks
            ]
            if numbers:
                pairs = [(landmarks[number, earlier_frame].yx_px, landmarks[number, frame].yx_px) for number in numbers]
                yield (chain, earlier_frame, np.array(pairs))
    for chain in sorted(chains, key=len, reverse=True):
        for earlier_frame in sorted(chain, reverse=True)[:2]:
            yield chain, earlier_frame, np.empty((0, 2, 2))


def _average_chain(
    chain: Mapping[int, tuple[int, Warp]],
    planes: Mapping[int, Plane],
    registration_images: Mapping[int, RegistrationImage],
    landmark_frames: frozenset[int],
    threads: Threads,
) -> Template:
    """Build one template. `chain` maps each frame to an earlier frame and the warp from that frame."""
    first = min(chain)
    if len(chain) == 1:
        return Template(planes[first], {first: chain[first][1]})
    size = np.array(planes[first].signal.shape)
    corners = np.array([(0, 0), (0, 1), (1, 0), (1, 1)]) * (size - 1.0)
    rigid = {first: Warp(np.eye(2, 3))}
    for frame, (earlier_frame, step_warp) in chain.items():
        rigid[frame] = Warp(rigid[earlier_frame].compose_with(step_warp, (1, 1)).affine)
    covered = np.vstack([warp.apply_inverse(corners) for warp in rigid.values()]).clip(-size, 2 * size)
    corner = covered.min(0).round()
    shape = tuple((covered.max(0).round() - corner + 1).astype(int).tolist())
    warps = {first: Warp.from_shift(corner)}
    for frame, (earlier_frame, step_warp) in chain.items():
        warps[frame] = warps[earlier_frame].compose_with(step_warp, shape)
    # Errors accumulate along a chain, so each warp is refined against the mean of all frames.
    strided_shape = tuple(-(-side // STRIDE) for side in shape)
    mean = RegistrationImage(
        _compute_interquartile_mean(
            np.stack(
                [
                    warp.resample_image(registration_images[frame].contrast, STRIDE, strided_shape)
                    for frame, warp in warps.items()
                ]
            )
        )
    )
    intensities = np.empty((len(warps), *shape), np.float32)

    def resample_frame(index: int) -> None:
        """Refine the warp of sample `index`, and resample it into `intensities`."""
        frame = list(chain)[index]
        if frame not in landmark_frames:
            warps[frame] = refine_warp(warps[frame], mean, registration_images[frame], first_level=2)
        sample_plane = planes[frame]
        intensities[index] = warps[frame].resample_image(
            np.where(sample_plane.observed, sample_plane.signal, np.nan), 1, shape
        )

    threads.run_tasks(resample_frame, range(len(warps)))
    subsampled = intensities[:, ::3, ::3]
    reference = _compute_interquartile_mean(subsampled.copy())
    intensities *= np.exp([-_estimate_log_gain(reference, sample) for sample in subsampled], dtype=np.float32)[
        :, None, None
    ]
    intensity = _compute_interquartile_mean(intensities)
    plane = Plane.from_image(np.nan_to_num(intensity), np.isfinite(intensity))._replace(
        smoothing_sigma=planes[first].smoothing_sigma
    )
    return Template(plane, warps, landmark_frames)


def _compute_interquartile_mean(layers: Array) -> Array:
    """Return the interquartile mean along axis 0, which rejects flashes and transients. Sorts `layers` in place."""
    layers.sort(axis=0)
    count = np.isfinite(layers).sum(0, np.int16)
    rank = np.arange(len(layers), dtype=np.int16)[:, None, None]
    trim_count = (count + 1) // 4
    total = layers.sum(0, where=(rank >= trim_count) & (rank < count - trim_count))
    return np.asarray(np.where(count > 0, total / np.maximum(count - 2 * trim_count, 1), np.nan), np.float32)


def _estimate_log_gain(reference: Array, resampled: Array) -> float:
    """Return the log of the median ratio of `resampled` to `reference`, where both are bright."""
    product = np.fmax(reference * resampled, 0) * (reference > 0)
    if not product.max() > 0:
        return 0.0
    is_bright = product > _GAIN_THRESHOLD_FRACTION * select_quantile(product[product > 0], 0.99)
    return math.log(select_quantile(resampled[is_bright] / reference[is_bright], 0.5))
