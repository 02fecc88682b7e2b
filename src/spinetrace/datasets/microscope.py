"""Image formation: renders fluorescent balls as the z-stack that a two-photon microscope records."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from spinetrace.core.numerics.compiled import Array, jit_nogil

_VOXEL_DEPTH_UM = 0.4  # much smaller than any axial blur
_MAX_PITCH_UM = 0.105  # larger pixels are supersampled
_DEPTH_MARGIN_UM = 3.0  # out-of-focus fluorescence is collected from this far above and below the slices
_HALO_DOWNSAMPLING = 4  # the halo is smooth, so it is blurred at a lower resolution


@dataclass(frozen=True, kw_only=True)
class Optics:
    """A point spread function that is a mixture of two Gaussians: a narrow core and a wide halo.

    Attributes
    ----------
    pixel_size : float
        Lateral pixel size in µm.
    blur : tuple of float
        Standard deviation of the core along y and x, in µm.
    axial_blur : float
        Standard deviation of the core along z, in µm.
    halo_fraction : float
        Fraction of the fluorescence that scattering and aberration move into the halo.
    halo_blur : float
        Lateral standard deviation of the halo, in µm.
    halo_axial_factor : float
        Axial standard deviation of the halo, as a multiple of `axial_blur`.
    """

    pixel_size: float = 0.1
    blur: tuple[float, float] = (0.2, 0.2)
    axial_blur: float = 0.9
    halo_fraction: float = 0.15
    halo_blur: float = 0.9
    halo_axial_factor: float = 2.2

    def render_stack(self, balls: Array, depths_um: Array, shape: tuple[int, int]) -> Array:
        """Render the noise-free z-stack of a union of balls.

        Parameters
        ----------
        balls : (ball_count, 5) float64
            z, y, x and radius in µm, and fluorophore concentration.
        depths_um : (slice_count,) float64
            Focal depth of each slice.
        shape : tuple of int
            Height and width in pixels.

        Returns
        -------
        (slice_count, height, width) float32
            Intensity, which is 1 inside a large body of unit concentration.
        """
        height, width = shape
        supersampling = math.ceil(self.pixel_size / _MAX_PITCH_UM)
        pitch_um = self.pixel_size / supersampling
        top_um = depths_um.min() - _DEPTH_MARGIN_UM
        layer_count = math.ceil((np.ptp(depths_um) + 2 * _DEPTH_MARGIN_UM) / _VOXEL_DEPTH_UM)
        layer_depths_um = top_um + _VOXEL_DEPTH_UM * (np.arange(layer_count) + 0.5)
        volume = np.zeros((layer_count, height * supersampling, width * supersampling), np.float32)
        _rasterize_balls(volume, balls - [top_um, -self.pixel_size / 2, -self.pixel_size / 2, 0, 0], pitch_um)

        def blur_axially(sigma_um: float) -> Array:
            z_scores = (depths_um[:, None] - layer_depths_um) / sigma_um
            weights = np.exp(-0.5 * z_scores**2) * _VOXEL_DEPTH_UM / sigma_um / math.tau**0.5
            return np.tensordot(weights.astype(np.float32), volume, 1)

        cores = blur_axially(self.axial_blur)
        halos = blur_axially(self.halo_axial_factor * self.axial_blur)
        halo_size = max(width // _HALO_DOWNSAMPLING, 1), max(height // _HALO_DOWNSAMPLING, 1)
        stack = np.empty((len(depths_um), height, width), np.float32)
        for index, (core, halo) in enumerate(zip(cores, halos, strict=True)):
            core = cv2.GaussianBlur(core, (0, 0), self.blur[1] / pitch_um, sigmaY=self.blur[0] / pitch_um)
            core = cv2.resize(core, (width, height), interpolation=cv2.INTER_AREA)
            halo = cv2.resize(halo, halo_size, interpolation=cv2.INTER_AREA)
            halo = cv2.GaussianBlur(halo, (0, 0), self.halo_blur / self.pixel_size / _HALO_DOWNSAMPLING)
            halo = cv2.resize(halo, (width, height))
            stack[index] = (1 - self.halo_fraction) * core + self.halo_fraction * halo
        return stack


def generate_smooth_noise(rng: np.random.Generator, shape: tuple[int, ...], scale_px: float) -> Array:
    """Generate 2D noise by bicubic interpolation of a grid of standard normal values.

    Parameters
    ----------
    rng : numpy.random.Generator
    shape : tuple of int
        Its last two values are the height and width.
    scale_px : float
        Spacing of the grid.

    Returns
    -------
    (height, width) float32
        Noise with a variance of about 1.
    """
    height, width = shape[-2:]
    knots = rng.normal(size=(round(height / scale_px) + 2, round(width / scale_px) + 2)).astype(np.float32)
    return np.asarray(cv2.resize(knots, (width, height), interpolation=cv2.INTER_CUBIC))


@jit_nogil
def _rasterize_balls(volume: Array, balls: Array, pitch_um: float) -> None:
    """Write the maximum over all balls into each voxel, so that overlapping balls form a uniform tube."""
    layer_count, row_count, column_count = volume.shape
    for index in range(len(balls)):
        z, y, x, radius, concentration = balls[index]
        if radius < pitch_um:  # too thin to sample: widen it, and keep the fluorescence per µm of tube
            concentration = concentration * (radius / pitch_um) ** 2
            radius = pitch_um
        if z + radius < 0 or z - radius > layer_count * _VOXEL_DEPTH_UM:
            continue
        first_row = max(int((y - radius) / pitch_um), 0)
        first_column = max(int((x - radius) / pitch_um), 0)
        for row in range(first_row, min(int((y + radius) / pitch_um) + 1, row_count)):
            for column in range(first_column, min(int((x + radius) / pitch_um) + 1, column_count)):
                squared_half_chord = (
                    radius**2 - ((row + 0.5) * pitch_um - y) ** 2 - ((column + 0.5) * pitch_um - x) ** 2
                )
                if squared_half_chord > 0:
                    start = (z - math.sqrt(squared_half_chord)) / _VOXEL_DEPTH_UM
                    stop = (z + math.sqrt(squared_half_chord)) / _VOXEL_DEPTH_UM
                    for layer in range(max(int(start), 0), min(int(stop) + 1, layer_count)):
                        coverage = min(stop, layer + 1) - max(start, layer)
                        volume[layer, row, column] = max(volume[layer, row, column], concentration * coverage)
