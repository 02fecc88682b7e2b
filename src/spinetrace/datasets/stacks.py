"""Renders z-stacks of one dendrite over days, with the ground truth of spine gains and losses."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from spinetrace.core.numerics.compiled import Array
from spinetrace.datasets.microscope import Optics, generate_smooth_noise
from spinetrace.datasets.tissue import (
    BALL_SPACING_UM,
    NO_BALLS,
    RADIUS,
    SpineSet,
    generate_axon,
    generate_debris,
    generate_neurite,
)

_DAY_SECONDS = 86400.0
# The criteria for a spine that an annotator would count.
_MIN_PROTRUSION_UM = 0.4
_MIN_VOLUME_UM3 = 0.03
_MIN_SEPARATION_UM = 0.8
_MIN_BORDER_DISTANCE_UM = 2


@dataclass(frozen=True, kw_only=True)
class StackRecipe:
    """The parameters of a simulated longitudinal experiment.

    Attributes
    ----------
    days : tuple of float
        Time of each imaging session.
    size : tuple of float
        Depth, height and width in µm.
    pixel_size, z_step : float
        In µm.
    photons : float
        Expected photon count per voxel on the shaft's centreline.
    density : float
        Spines per µm, in all directions around the shaft.
    loss_rate : float
        Probability that a spine is lost by the next session.
    gain_rate : float, optional
        Expected new spines per session, as a fraction of those in the first session. By default `loss_rate`.
    axons : int
        Number of crossing axons, and of debris particles.
    poor_sessions : tuple of int
        Indices of the sessions with a low signal and a wide point spread function.
    movement : float
        Factor on the translation, rotation and deformation between sessions.
    random_seed : int
    """

    days: tuple[float, ...] = (0, 4, 8, 12, 16)
    size: tuple[float, float, float] = (11.0, 13.0, 28.0)
    pixel_size: float = 0.12
    z_step: float = 1.0
    photons: float = 60.0
    density: float = 0.8
    loss_rate: float = 0.12
    gain_rate: float | None = None
    axons: int = 2
    poor_sessions: tuple[int, ...] = ()
    movement: float = 1.0
    random_seed: int = 0


@dataclass(frozen=True)
class StackSimulation:
    """Simulated z-stacks and their ground truth.

    Attributes
    ----------
    frames : (session_count, slice_count, height, width) uint16
    truth : pandas.DataFrame
        A row for each spine and session in which it exists: spine, frame, the head's z, y and x in voxels,
        volume_um3, length_3d in µm, and counted. A counted spine protrudes laterally, exceeds a minimum volume, and is
        separated from its neighbours and from the borders.
    pixel_size, z_step : float
        In µm.
    times : (session_count,) float64
        In seconds.
    """

    frames: Array
    truth: pd.DataFrame
    pixel_size: float
    z_step: float
    times: Array

    @property
    def seeds(self) -> pd.DataFrame:
        """A seed table with the centre of each counted spine's head, in the first session in which it exists."""
        first_rows = self.truth[self.truth.counted].drop_duplicates("spine")
        return first_rows[["spine", "frame", "z", "y", "x"]].reset_index(drop=True)


def simulate_stacks(recipe: StackRecipe) -> StackSimulation:
    """Render a z-stack for each session, with spine turnover, tissue motion, and Poisson and read noise.

    Parameters
    ----------
    recipe : StackRecipe
        Equal recipes give identical results.

    Returns
    -------
    StackSimulation
    """
    rng = np.random.default_rng(recipe.random_seed)
    size_um = np.array(recipe.size)
    extent_um = size_um[2] / 2 + 4
    azimuth = rng.normal(0, 0.06)
    shaft = generate_neurite(rng, size_um / 2, azimuth, (extent_um, extent_um), rng.uniform(0.38, 0.5), tortuosity=0.15)
    debris = generate_debris(rng, size_um, recipe.axons)
    axons = [generate_axon(rng, size_um)[0] for _ in range(recipe.axons)]
    clutter = np.vstack([NO_BALLS, debris, *axons])
    is_present = _sample_presence(rng, recipe, round(recipe.density * len(shaft) * BALL_SPACING_UM))
    baseline_spines = SpineSet.from_rng(rng, shaft, len(is_present), size=1.1)
    is_counted = select_countable_spines(baseline_spines, shaft, is_present, size_um)

    voxel_size_um = np.array([recipe.z_step, recipe.pixel_size, recipe.pixel_size])
    slice_count, height, width = np.round(size_um / voxel_size_um).astype(int).tolist()
    depths_um = np.arange(slice_count) * recipe.z_step
    optics = Optics(pixel_size=recipe.pixel_size)
    shaft_intensity = optics.render_stack(shaft, size_um[:1] / 2, (height, width)).max()
    frames = np.empty((len(recipe.days), slice_count, height, width), np.uint16)
    tables = []
    for frame in range(len(recipe.days)):
        spines = baseline_spines.perturb_shapes(rng, 1.0)
        motion = _TissueMotion.from_rng(rng, size_um, recipe.movement * (frame > 0))
        balls = np.vstack([shaft, clutter, spines[is_present[:, frame]].build_balls().reshape(-1, 5)])
        balls[:, :3] = motion.transform_points(balls[:, :3])
        is_poor = frame in recipe.poor_sessions
        blur_um = optics.blur[0] * (1.7 if is_poor else rng.uniform(0.95, 1.1))
        session_optics = replace(optics, blur=(blur_um, blur_um), axial_blur=4.5 * blur_um)
        intensity = session_optics.render_stack(balls, depths_um, (height, width)) / shaft_intensity
        intensity += 0.03 * np.exp(0.4 * generate_smooth_noise(rng, intensity.shape, 5 / recipe.pixel_size))
        intensity *= recipe.photons * (0.25 if is_poor else rng.uniform(0.8, 1.2))
        frames[frame] = np.round(4 * rng.poisson(intensity) + rng.normal(100, 3, intensity.shape))
        table = pd.DataFrame(motion.transform_points(spines.head_centres) / voxel_size_um, columns=["z", "y", "x"])
        table = table.assign(volume_um3=_compute_volumes(spines), length_3d=spines.lengths, counted=is_counted)
        tables.append(table.assign(spine=table.index + 1, frame=frame)[is_present[:, frame]])
    truth = pd.concat(tables).set_index(["spine", "frame"]).sort_index().reset_index()
    times = _DAY_SECONDS * np.array(recipe.days, float)
    return StackSimulation(frames, truth, recipe.pixel_size, recipe.z_step, times)


@dataclass(frozen=True)
class _TissueMotion:
    """A sinusoidal deformation along x, followed by a rotation with axial tilt, and a translation."""

    centre_um: Array
    translation_um: Array
    rotation: Array
    phases: Array
    deformation_um: float

    @classmethod
    def from_rng(cls, rng: np.random.Generator, size_um: Array, amplitude: float) -> _TissueMotion:
        """Sample the motion of one session.

        Parameters
        ----------
        rng : numpy.random.Generator
        size_um : (3,) float64
            Of the imaged volume, whose centre is the centre of rotation.
        amplitude : float
            Factor on all components. 0 gives the identity.
        """
        tilt, angle = amplitude * rng.normal(0, [0.02, 0.04])
        rotation = np.array([[1, 0, tilt], [0, np.cos(angle), -np.sin(angle)], [0, np.sin(angle), np.cos(angle)]])
        translation_um = amplitude * rng.normal(0, [0.6, 0.7, 0.9])
        return cls(size_um / 2, translation_um, rotation, rng.uniform(0, 7, 3), 0.2 * amplitude)

    def transform_points(self, points_um: Array) -> Array:
        """Apply the motion to (point_count, 3) rows of z, y and x."""
        deformed_um = points_um + self.deformation_um * np.sin(points_um[:, 2:] / 5 + self.phases)
        return np.asarray((deformed_um - self.centre_um) @ self.rotation.T + self.centre_um + self.translation_um)


def _sample_presence(rng: np.random.Generator, recipe: StackRecipe, initial_count: int) -> Array:
    """Return (spine_count, session_count) bool, from Poisson gains and geometric lifetimes."""
    session_count = len(recipe.days)
    gain_rate = recipe.loss_rate if recipe.gain_rate is None else recipe.gain_rate
    gain_counts = rng.poisson(gain_rate * initial_count, session_count - 1)
    first_sessions = np.repeat(np.arange(session_count), [initial_count, *gain_counts])
    ages = np.arange(session_count) - first_sessions[:, None]
    survives = (ages <= 0) | (rng.random(ages.shape) >= recipe.loss_rate)
    return np.asarray((ages >= 0) & np.logical_and.accumulate(survives, axis=1))


def _compute_volumes(spines: SpineSet) -> Array:
    """Return each spine's volume in µm³, by counting the lattice points inside it and outside its shaft ball."""
    pitch_um = 0.05
    volumes = []
    for balls, shaft_ball in zip(spines.build_balls(), spines.shaft_balls, strict=True):
        lower_bounds = (balls[:, :3] - balls[:, RADIUS, None]).min(0)
        upper_bounds = (balls[:, :3] + balls[:, RADIUS, None]).max(0)
        z, y, x = np.ix_(*(np.arange(*bounds, pitch_um) for bounds in zip(lower_bounds, upper_bounds, strict=True)))
        shaft_mask, *ball_masks = (
            (z - ball_z) ** 2 + (y - ball_y) ** 2 + (x - ball_x) ** 2 < radius**2
            for ball_z, ball_y, ball_x, radius, _ in [shaft_ball, *balls]
        )
        volumes.append(np.count_nonzero(np.any(ball_masks, axis=0) & ~shaft_mask) * pitch_um**3)
    return np.array(volumes)


def select_countable_spines(spines: SpineSet, shaft: Array, is_present: Array, size_um: Array) -> Array:
    """Return (spine_count,) bool: whether an annotator would count each spine.

    Parameters
    ----------
    spines : SpineSet
    shaft : (ball_count, 5) float64
        The balls that a head must stand out from, seen from above.
    is_present : (spine_count, session_count) bool
        Only spines that share a session can crowd each other.
    size_um : (3,) float64
        Of the imaged volume.
    """
    centres = spines.head_centres
    distances = np.linalg.norm((centres[:, None] - centres) * [0.3, 1, 1], axis=2)  # axial resolution is lower
    coexists = is_present @ is_present.T
    is_crowded = ((distances < _MIN_SEPARATION_UM) & coexists).sum(1) > 1
    is_inside = ((centres > _MIN_BORDER_DISTANCE_UM) & (centres < size_um - _MIN_BORDER_DISTANCE_UM)).all(1)
    is_protruding = spines.compute_protrusions(shaft) > _MIN_PROTRUSION_UM
    return np.asarray(is_protruding & (_compute_volumes(spines) > _MIN_VOLUME_UM3) & ~is_crowded & is_inside)
