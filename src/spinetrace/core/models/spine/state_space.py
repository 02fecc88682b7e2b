"""The four tracking methods for spines, as choices of shape space, energy terms and dynamics."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from spinetrace.core.image.grid import MICRON
from spinetrace.core.inference.dynamics import Dynamics, Regime, StaticDynamics, TemporalDynamics
from spinetrace.core.inference.filter import ParticleFilter
from spinetrace.core.inference.presence import DEFAULT_LOSS_PROBABILITY, PresenceChain
from spinetrace.core.levelset.chan_vese import Optics
from spinetrace.core.levelset.energy import Term
from spinetrace.core.levelset.group import AnyShapeSpace
from spinetrace.core.levelset.regularity import Regularity
from spinetrace.core.levelset.space import FIRST_MODE, LOG_BRIGHTNESS, build_cosine_space
from spinetrace.core.models.spine.necks import build_head_neck_prior
from spinetrace.core.models.spine.shape_grid import GRID_ORIGIN, soften_distance
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.priors.shapes import ShapePrior
from spinetrace.core.settings import Settings

FREE_MODE_SIGMA = 0.13
"""With no shape prior, σ of each cosine mode's coefficient, in grid pixels."""


class MotionSigmas(NamedTuple):
    """Standard deviations of one frame's change under one motion regime.

    Attributes
    ----------
    translation_um : float
        Along each axis.
    rotation : float
        In radians.
    log_scale, log_brightness : float
        Of the natural logarithms.
    shape_frames : float
        See `Regime`.
    """

    translation_um: float
    rotation: float
    log_scale: float
    log_brightness: float
    shape_frames: float

    def to_regime(self, is_brightness_free: bool) -> Regime:
        """Convert to a `Regime` on the working grid.

        Parameters
        ----------
        is_brightness_free : bool
            Add 1 to the variance of the log brightness, so that earlier frames hardly constrain it.

        Returns
        -------
        Regime
        """
        translation_grid = self.translation_um * MICRON
        log_brightness = math.hypot(self.log_brightness, is_brightness_free)
        sigmas = [translation_grid, translation_grid, self.rotation, self.log_scale, log_brightness]
        return Regime(np.diag(sigmas) ** 2, self.shape_frames)


class Parameters(NamedTuple):
    """Constants of the spine model. `_grid` means grid pixels. The `free_` ones apply with no shape prior."""

    slow_regime: MotionSigmas = MotionSigmas(0.04, 0.06, 0.015, 0.05, 1)
    resizing_regime: MotionSigmas = MotionSigmas(0.09, 0.07, 0.22, 0.35, 2)  # a threefold volume step is under 2 σ
    fast_regime: MotionSigmas = MotionSigmas(math.nan, 0.15, 0.08, 0.25, 8)  # its translation is `Settings.motion`
    regime_probabilities: tuple[float, ...] = (0.75, 0.1, 0.15)  # per frame, in that order
    reappearance_factor: float = 0.2  # times the loss rate: the probability that an absent spine reappears
    blur_sigma_um: float = 0.14  # of a typical objective. Curves depend on it too little to gain from an estimate
    dome_depth_grid: float = 0.3 * MICRON  # a round body is thickest, and so brightest, at its centre
    free_radius_grid: float = 0.4 * MICRON  # of the initial disc
    free_grid_shape: tuple[int, int] = (44, 29)
    free_wavelength_grid: float = 0.8 * MICRON  # the shortest of the cosine modes
    free_regularity: Regularity = Regularity(length_weight=0.05, eikonal_weight=0.15)


PARAMETERS = Parameters()


class SpineStateSpaceModel:
    """The shape space, dynamics and presence model that all the spines of a run have in common.

    Parameters
    ----------
    settings : Settings
        `method` selects the shape space and the dynamics.
    prior : ShapePrior
        A spine prior, with its outline network.

    Attributes
    ----------
    is_prior_free : bool
        Whether the method is `chan-vese`, which has no shape prior.
    is_temporal : bool
        Whether a frame's shape prior depends on the previous frame.
    fixed_terms : list of Term
        The energy terms besides the data term and the shape prior.
    get_dynamics : callable
        Returns the cached `Dynamics` over a number of typical frame intervals.
    """

    def __init__(self, settings: Settings, prior: ShapePrior) -> None:
        assert prior.segmenter
        self.settings = settings
        self.segmenter = prior.segmenter
        self.is_prior_free = settings.method == "chan-vese"
        self.is_temporal = settings.method in ("particle", "temporal")
        if settings.coupled_neck and not self.is_prior_free:
            prior = build_head_neck_prior(prior)
        self.prior = prior

        self.space: AnyShapeSpace = prior.space
        self.fixed_terms: list[Term] = []
        if self.is_prior_free:
            self.space = build_cosine_space(
                PARAMETERS.free_grid_shape, GRID_ORIGIN, PARAMETERS.free_radius_grid, PARAMETERS.free_wavelength_grid
            )
            self.fixed_terms.append(PARAMETERS.free_regularity)
        elif settings.coupling == "pose" and prior.relative_pose:
            self.fixed_terms.append(prior.relative_pose)

        blur_sigma_um = PARAMETERS.blur_sigma_um if settings.specified_blur_um is None else settings.specified_blur_um
        self.optics = Optics(MICRON * blur_sigma_um, PARAMETERS.dome_depth_grid)
        self.particle_filter = ParticleFilter(self.space, settings.particles, settings.iterations)
        loss_probability = settings.loss_rate or DEFAULT_LOSS_PROBABILITY
        self.presence_model = PresenceChain(loss_probability, loss_probability * PARAMETERS.reappearance_factor)

        regime_sigmas = [PARAMETERS.fast_regime._replace(translation_um=settings.motion)]
        self.regime_probabilities: list[float] = [1.0]
        if self.is_temporal:
            regime_sigmas = [PARAMETERS.slow_regime, PARAMETERS.resizing_regime, *regime_sigmas]
            self.regime_probabilities = list(PARAMETERS.regime_probabilities)
        self._regimes = [
            sigmas.to_regime(not settings.intensity_memory).apply_settings(settings) for sigmas in regime_sigmas
        ]
        self.get_dynamics = lru_cache(4)(self._build_dynamics)

    def _build_dynamics(self, elapsed_steps: float) -> Dynamics:
        """Return the dynamics over `elapsed_steps` typical frame intervals."""
        regimes = [regime.scale_to_interval(elapsed_steps) for regime in self._regimes]
        if self.is_prior_free:
            return StaticDynamics(np.zeros((1, self.space.state_size - FIRST_MODE)), FREE_MODE_SIGMA, regimes)
        if self.settings.method == "static":
            return StaticDynamics(self.prior.before[self.prior.representatives], self.prior.kernel_size, regimes)
        return TemporalDynamics(self.prior, regimes)

    def predict_intensity(self, state: Array) -> Patch:
        """Render the blurred image of a spine.

        Parameters
        ----------
        state : (state_size,) ndarray
            Pose, brightness and shape coefficients.

        Returns
        -------
        Patch
            float32 intensities on the working grid.
        """
        top, left, distance = self.space.rasterize_distance(state, 1.0, 2.5 * self.optics.blur_sigma)
        return Patch(top, left, self.optics.render_intensity(distance, math.exp(state[LOG_BRIGHTNESS])))

    def rasterize_soft_mask(self, state: Array) -> Patch:
        """Rasterize a curve with antialiasing.

        Parameters
        ----------
        state : (state_size,) ndarray
            Pose, brightness and shape coefficients.

        Returns
        -------
        Patch
            The float32 fraction of each pixel of the working grid that lies inside the curve.
        """
        top, left, distance = self.space.rasterize_distance(state, 1.0, 1.0)
        return Patch(top, left, soften_distance(distance))
