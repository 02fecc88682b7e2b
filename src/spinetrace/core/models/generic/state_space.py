"""The four tracking methods for one object or one coupled group, as choices of shape space, terms and dynamics."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spinetrace.core.inference.dynamics import Dynamics, Regime, StaticDynamics, TemporalDynamics
from spinetrace.core.inference.filter import ParticleFilter
from spinetrace.core.inference.presence import DEFAULT_LOSS_PROBABILITY, PresenceChain
from spinetrace.core.levelset.energy import Term
from spinetrace.core.levelset.group import POSE, AnyShapeSpace, ComponentTerms, GroupSpace
from spinetrace.core.levelset.regularity import Regularity
from spinetrace.core.levelset.space import FIRST_MODE, SHAPE, build_cosine_space
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.matrices import normalise_rows
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.priors.shapes import ShapePrior
from spinetrace.core.settings import Settings

FREE_MODE_SIGMA = 0.5
"""With no shape prior, σ of each cosine mode's coefficient, in grid pixels."""
FIXED_BRIGHTNESS_SIGMA = 0.01
"""σ of the log brightness. Membership has a contrast of 1 by construction."""
_FAR_DISTANCE = np.float32(20.0)  # φ beyond a curve's raster, in grid pixels


class Parameters(NamedTuple):
    """Constants of the generic model. The `free_` ones apply with no shape prior."""

    # σ per frame of translation (object radii), rotation (radians) and log scale; then `Regime.shape_frames`.
    slow_regime: tuple[float, ...] = (0.06, 0.04, 0.02, 1)
    fast_regime: tuple[float, ...] = (0.4, 0.2, 0.08, 2)
    regime_probabilities: tuple[float, ...] = (0.7, 0.3)  # per frame, in that order
    reappearance_probability: float = 0.05  # per frame, of an absent object
    max_mode_count: int = 10  # enough for one mode per class
    window_radius_factor: float = 1.8  # half the side of an object's window, in object radii
    iteration_factor: int = 2  # times `Settings.iterations`: a sharp edge needs more steps than a spine
    free_iteration_factor: int = 5
    free_radius_fraction: float = 0.2  # of the object's radius: the initial disc
    free_wave_count: int = 7  # of the finest cosine mode, across the grid
    free_regularity: Regularity = Regularity(length_weight=0.25, eikonal_weight=0.05)


PARAMETERS = Parameters()


class GenericStateSpaceModel:
    """The shape space, dynamics and presence model of one object, or of one coupled group.

    Parameters
    ----------
    settings : Settings
        `method` selects the shape space and the dynamics.
    prior : ShapePrior
        With pose statistics, and one component for each member.

    Attributes
    ----------
    is_prior_free : bool
        Whether the method is `chan-vese`, which has no shape prior.
    radii : list of float
        Each member's extent from its centre, in grid pixels.
    member_spaces : sequence of ShapeSpace
        Each member's shape space.
    iteration_count : int
        The maximum number of steps of one curve evolution.
    """

    def __init__(self, settings: Settings, prior: ShapePrior) -> None:
        assert prior.pose_statistics
        self.settings = settings
        self.prior = prior
        self.pose_statistics = prior.pose_statistics
        self.is_prior_free = settings.method == "chan-vese"
        learned_spaces = prior.space.components if isinstance(prior.space, GroupSpace) else (prior.space,)
        self.radii = [max(min(space.grid_shape) / 2 - 7, 3) for space in learned_spaces]

        self.space: AnyShapeSpace = prior.space
        self.regime_probabilities: list[float] = list(PARAMETERS.regime_probabilities)
        regime_sigmas = [PARAMETERS.slow_regime, PARAMETERS.fast_regime]
        iteration_factor = PARAMETERS.iteration_factor
        if self.is_prior_free:
            side = 3 * learned_spaces[0].grid_shape[0] // 2
            disc_radius = PARAMETERS.free_radius_fraction * self.radii[0] + 1
            wavelength = side / PARAMETERS.free_wave_count
            self.space = build_cosine_space((side, side), (side // 2, side // 2), disc_radius, wavelength)
            self.regime_probabilities = [1.0]
            regime_sigmas = [PARAMETERS.fast_regime]
            iteration_factor = PARAMETERS.free_iteration_factor

        self.member_spaces = self.space.components if isinstance(self.space, GroupSpace) else (self.space,)
        self.iteration_count = iteration_factor * settings.iterations
        self.particle_filter = ParticleFilter(
            self.space, settings.particles, self.iteration_count, PARAMETERS.max_mode_count
        )
        motion_scale = max(self.radii) * settings.motion / Settings.motion
        self._regimes = []
        for translation, rotation, log_scale, shape_frames in regime_sigmas:
            translation_grid = translation * motion_scale
            sigmas = [translation_grid, translation_grid, rotation, log_scale, FIXED_BRIGHTNESS_SIGMA]
            self._regimes.append(Regime(np.diag(sigmas) ** 2, shape_frames).apply_settings(settings))
        loss_probability = settings.loss_rate or DEFAULT_LOSS_PROBABILITY
        self.presence_model = PresenceChain(loss_probability, PARAMETERS.reappearance_probability)

    def get_dynamics(self, source_frame: int, target_frame: int, elapsed_steps: float) -> Dynamics:
        """Return the transition model between two frames.

        Parameters
        ----------
        source_frame, target_frame : int
            Frame indices, which select the training pairs.
        elapsed_steps : float
            In typical frame intervals. It scales only the pose's variance, as the training pairs are a frame apart.

        Returns
        -------
        Dynamics
        """
        regimes = [Regime(regime.pose_covariance * elapsed_steps, regime.shape_frames) for regime in self._regimes]
        if self.is_prior_free:
            return StaticDynamics(np.zeros((1, self.space.state_size - FIRST_MODE)), FREE_MODE_SIGMA, regimes)
        return TemporalDynamics(self.prior.select_pairs(source_frame, target_frame), regimes)

    def combine_energy_terms(self, member_terms: Sequence[Sequence[Term]]) -> list[Term]:
        """Assemble the group's energy, all but the shape prior (paper Eq. 7).

        Parameters
        ----------
        member_terms : sequence of sequence of Term
            The terms that act on each member alone.

        Returns
        -------
        list of Term
        """
        if not isinstance(self.space, GroupSpace):
            return [*member_terms[0], PARAMETERS.free_regularity] if self.is_prior_free else list(member_terms[0])
        group_terms: list[Term] = [ComponentTerms(index, terms) for index, terms in enumerate(member_terms)]
        if self.settings.coupling == "pose" and self.prior.relative_pose:
            group_terms.append(self.prior.relative_pose)
        return group_terms

    def split_state(self, state: Array) -> list[Array]:
        """Return each member's state, from the group's `state`."""
        return self.space.split_state(state) if isinstance(self.space, GroupSpace) else [state]

    def apply_poses(self, state: Array, poses: Array) -> Array:
        """Move the members, keeping their shapes.

        Parameters
        ----------
        state : (state_size,) ndarray
            The group's state.
        poses : (member_count, 4) ndarray
            y, x, angle and log scale.

        Returns
        -------
        (state_size,) ndarray
        """
        if isinstance(self.space, GroupSpace):
            return self.space.apply_poses(state, poses)
        return np.asarray(np.r_[poses[0], state[POSE.stop :]])

    def compute_signed_distances(self, state: Array, boxes: Sequence[Patch]) -> list[Array]:
        """Rasterize each member's φ.

        Parameters
        ----------
        state : (state_size,) ndarray
            The group's state.
        boxes : sequence of Patch
            The extent of each member's raster on the working grid.

        Returns
        -------
        list of ndarray
            float32, in grid pixels.
        """
        distances = [
            Patch(*space.rasterize_distance(member_state, 1.0, 8.0))
            for space, member_state in zip(self.member_spaces, self.split_state(state), strict=True)
        ]
        return [box.crop_patch(distance, _FAR_DISTANCE) for box, distance in zip(boxes, distances, strict=True)]

    def get_window(self, member_index: int, centre_grid: Array, log_scale: float) -> Patch:
        """Return a square that contains a member and its background.

        Parameters
        ----------
        member_index : int
            The object's index in its group.
        centre_grid : (2,) ndarray
            Its position (y, x) on the working grid.
        log_scale : float
            Its size relative to the training shapes.

        Returns
        -------
        Patch
            With uninitialized values.
        """
        half_side = math.ceil(PARAMETERS.window_radius_factor * self.radii[member_index] * math.exp(log_scale)) + 10
        top, left = round(centre_grid[0]) - half_side, round(centre_grid[1]) - half_side
        return Patch(top, left, np.empty((2 * half_side + 1,) * 2, bool))

    def compute_class_probabilities(self, state: Array, frame: int) -> Array:
        """Classify a shape by the kernel density estimate of each class.

        Parameters
        ----------
        state : (state_size,) ndarray
            The group's state.
        frame : int
            Index of the frame, which selects the training shapes.

        Returns
        -------
        (class_count,) ndarray
        """
        shapes, classes = self.prior.get_frame_shapes(frame)
        weights = -0.5 * ((shapes - state[SHAPE]) ** 2).sum(1)[None] / self.prior.kernel_size**2
        normalise_rows(weights)  # in place, from log weights to probabilities
        return np.bincount(classes, weights[0], len(self.prior.class_names))
