"""Renders a two-photon time series of generated spines, with its exact ground truth."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import ndimage

from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch
from spinetrace.datasets.spine_shapes import SpineShape

_SUPERSAMPLING = 2  # rendered samples per pixel, along each axis
_BASE_OVERLAP_UM = 0.12  # length of a spine's base that lies inside the shaft


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The parameters of a simulated time series. Spines are numbered from 1, left to right, on alternate sides.

    Attributes
    ----------
    frames : int
        Number of frames.
    height, width, pixel_size : float
        In µm.
    spines : int
        Number of spines.
    photons : float
        Expected photon count per pixel on the shaft's centreline.
    blur : float
        Standard deviation of the point spread function, in µm.
    drift : float
        Standard deviation of the displacement between frames, in µm.
    bleaching : float
        Fraction of the fluorescence that photobleaching removes by the last frame.
    steps : mapping of int to (int, float)
        For a spine, the frame and the factor of a persistent change in volume.
    lives : mapping of int to range
        For a spine, the frames in which it exists. By default it exists in all.
    lost_frames : tuple of int
        Frames in which bands of scan lines are missing.
    random_seed : int
    """

    frames: int = 12
    height: float = 10.0
    width: float = 16.0
    pixel_size: float = 0.07
    spines: int = 7
    photons: float = 120.0
    blur: float = 0.14
    drift: float = 0.15
    bleaching: float = 0.2
    steps: Mapping[int, tuple[int, float]] = field(default_factory=dict)
    lives: Mapping[int, range] = field(default_factory=dict)
    lost_frames: tuple[int, ...] = ()
    random_seed: int = 0


@dataclass(frozen=True)
class Simulation:
    """A simulated time series and its ground truth.

    Attributes
    ----------
    frames : (frame_count, height, width) uint16
    labels : (frame_count, height, width) uint16
        The spine's number at each pixel, or 0.
    truth : pandas.DataFrame
        A row for each spine and frame in which it exists: spine, frame, the head's y and x in pixels, and volume
        (integrated intensity relative to the shaft's peak, in µm²).
    pixel_size : float
        In µm.
    """

    frames: Array
    labels: Array
    truth: pd.DataFrame
    pixel_size: float

    @property
    def seeds(self) -> pd.DataFrame:
        """A seed table with the centre of each spine's head, in the first frame in which it exists."""
        return self.truth.drop_duplicates("spine")[["spine", "frame", "y", "x"]].reset_index(drop=True)


def simulate(recipe: Recipe) -> Simulation:
    """Render a dendrite with spines, under drift, photobleaching, and Poisson and read noise.

    Parameters
    ----------
    recipe : Recipe
        Equal recipes give identical results.

    Returns
    -------
    Simulation
    """
    rng = np.random.default_rng(recipe.random_seed)
    height = round(recipe.height / recipe.pixel_size)
    width = round(recipe.width / recipe.pixel_size)
    shaft = _Shaft(recipe, rng.uniform(0, 2 * np.pi, 2), rng.uniform(0.35, 0.5))
    spacing_um = (recipe.width - 3) / max(recipe.spines, 1)
    base_xs_um = 1.5 + spacing_um * (np.arange(recipe.spines) + rng.uniform(0.3, 0.7, recipe.spines))
    shapes = [SpineShape.from_rng(rng) for _ in base_xs_um]
    mean_tilts = rng.normal(0, 0.22, len(shapes))
    concentrations = np.exp(rng.normal(-0.1, 0.2, len(shapes)))

    frames = np.empty((recipe.frames, height, width), np.uint16)
    labels = np.zeros((recipe.frames, height, width), np.uint16)
    pitch_um = recipe.pixel_size / _SUPERSAMPLING
    drift_um = np.zeros(2)
    rows = []
    for frame in range(recipe.frames):
        sample_indices = np.indices((height * _SUPERSAMPLING, width * _SUPERSAMPLING))
        y, x = (sample_indices + 0.5) * pitch_um - drift_um[:, None, None]
        thickness = shaft.compute_thickness(y, x)
        is_outside_shaft = thickness == 0
        sample_labels = np.zeros(y.shape, np.uint16)
        for index, base_x_um in enumerate(base_xs_um):
            spine = index + 1
            shape = shapes[index]
            if frame in recipe.lives.get(spine, range(recipe.frames)):
                step_frame, volume_factor = recipe.steps.get(spine, (0, 1.0))
                if frame >= step_frame:
                    shape = shape.scale_volume(volume_factor)
                tilt = mean_tilts[index] + rng.normal(0, 0.03)
                base_um, direction = shaft.locate_base(base_x_um, (-1) ** index, tilt)
                head_um = base_um + shape.length * direction + drift_um
                mask, body = _render_spine(shape, head_um, -direction, pitch_um)
                body = Patch(
                    body.top, body.left, body.values * concentrations[index] * body.crop_image(is_outside_shaft)
                )
                body.add_to(thickness)
                mask.paint_label(sample_labels, spine)
                volume = body.values.sum() * pitch_um**2 / shaft.compute_peak_intensity(base_x_um)
                rows.append((spine, frame, *(head_um / recipe.pixel_size - 0.5), volume))
            shapes[index] = shapes[index].perturb_shape(rng, 0.6)
        pixel_centres = slice(_SUPERSAMPLING // 2, None, _SUPERSAMPLING)
        labels[frame] = (sample_labels * is_outside_shaft)[pixel_centres, pixel_centres]
        frames[frame] = _acquire_frame(thickness / (2 * shaft.radius), recipe, frame, rng)
        drift_um = 0.95 * drift_um + rng.normal(0, recipe.drift, 2)
    truth = pd.DataFrame(rows, columns=["spine", "frame", "y", "x", "volume"])
    return Simulation(frames, labels, truth.sort_values(["spine", "frame"], ignore_index=True), recipe.pixel_size)


@dataclass(frozen=True)
class _Shaft:
    """A cylinder along x whose centreline and radius are sinusoids. Lengths are in µm."""

    recipe: Recipe
    phases: Array
    radius: float

    def _compute_geometry(self, x: Array) -> tuple[Array, Array, Array]:
        """Return the centreline's y, its slope, and the radius at `x`."""
        phase = x / 3.5 + self.phases[0]
        radius = self.radius * (1 + 0.08 * np.sin(x / 1.7 + self.phases[1]))
        return self.recipe.height / 2 + 0.9 * np.sin(phase), 0.9 / 3.5 * np.cos(phase), radius

    def compute_thickness(self, y: Array, x: Array) -> Array:
        """Return the extent along z on the 2D coordinate grids `y` and `x`."""
        centre_y, slope, radius = self._compute_geometry(x[0])
        return np.asarray(2 * np.sqrt(np.maximum(radius**2 - (y - centre_y) ** 2 / (1 + slope**2), 0)))

    def compute_peak_intensity(self, x: float) -> float:
        """Return the blurred thickness on the centreline, averaged over a few µm around `x`."""
        axial_scores = np.linspace(-2, 2, 9)
        lateral_scores = np.linspace(-3, 3, 61)[:, None]
        _, _, radius = self._compute_geometry(x + 1.5 * axial_scores)
        thickness = 2 * np.sqrt(np.maximum(radius**2 - (lateral_scores * self.recipe.blur) ** 2, 0))
        return float(np.average(thickness, weights=np.exp(-0.5 * (axial_scores**2 + lateral_scores**2))))

    def locate_base(self, x: float, side: int, tilt: float) -> tuple[Array, Array]:
        """Return the (y, x) of a spine's base in µm, and the unit vector from there to its head.

        Parameters
        ----------
        x : float
            Position along the centreline, in µm.
        side : int
            1 for the side of greater y, and -1 for the other.
        tilt : float
            Rotation from the surface normal, in radians.
        """
        centre_y, slope, radius = self._compute_geometry(np.array(x))
        normal = side * np.array([1, -slope]) / np.hypot(1, slope)
        rotation = np.array([[np.cos(tilt), -np.sin(tilt)], [np.sin(tilt), np.cos(tilt)]])
        return np.array([centre_y, x]) + (radius - _BASE_OVERLAP_UM) * normal, rotation @ normal


def _render_spine(shape: SpineShape, head_um: Array, axis: Array, pitch_um: float) -> tuple[Patch, Patch]:
    """Return a spine's mask, and the thickness of the largest inscribed ball. `axis` points from head to base."""
    extent_um = max(shape.length, shape.head_radius * 1.5) + shape.base_half_width
    top, left = np.floor((head_um - extent_um) / pitch_um).astype(int)
    size = round(2 * extent_um / pitch_um)
    y, x = (np.indices((size, size)) + np.array([top, left])[:, None, None] + 0.5) * pitch_um - head_um[:, None, None]
    mask = Patch.from_mask(shape.contains_points(y * axis[0] + x * axis[1], x * axis[0] - y * axis[1]), top, left)
    assert mask
    mask = mask.pad_values(1)
    edge_distance = ndimage.distance_transform_edt(mask.values) * pitch_um
    radius = ndimage.maximum_filter(edge_distance, round(1.2 * shape.head_radius / pitch_um))
    return mask, Patch(mask.top, mask.left, 2 * np.sqrt(edge_distance * (2 * radius - edge_distance)))


def _acquire_frame(fluorescence: Array, recipe: Recipe, frame: int, rng: np.random.Generator) -> Array:
    """Blur and bin the supersampled `fluorescence`, and return detector counts at a gain of 2 and an offset of 100."""
    blurred = ndimage.gaussian_filter(fluorescence, recipe.blur / recipe.pixel_size * _SUPERSAMPLING)
    intensity = blurred.reshape(len(blurred) // _SUPERSAMPLING, _SUPERSAMPLING, -1, _SUPERSAMPLING).mean((1, 3)) + 0.03
    intensity *= recipe.photons * (1 - recipe.bleaching * frame / max(recipe.frames - 1, 1))
    if frame in recipe.lost_frames:
        for first_row in rng.integers(0, len(intensity), 4):
            intensity[first_row : first_row + round(0.5 / recipe.pixel_size)] = 0
    return np.asarray(np.round(2 * rng.poisson(intensity) + rng.normal(100, 2, intensity.shape)))
