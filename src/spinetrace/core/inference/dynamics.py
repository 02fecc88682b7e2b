"""The transition density of a state from one frame to the next: p(Cᵗ | Cᵗ⁻¹)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from spinetrace.core.inference.particles import ParticleSet
from spinetrace.core.levelset.space import FIRST_MODE, LOG_SCALE, SHAPE
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.matrices import compute_inverse_root
from spinetrace.core.priors.density import KernelDensity
from spinetrace.core.priors.shapes import ShapePrior
from spinetrace.core.settings import Settings


class Parameters(NamedTuple):
    """The constants of the pose dynamics."""

    log_scale_retention: float = 0.98  # per frame: the scale reverts to that of the training shapes


PARAMETERS = Parameters()


def get_pose_sigma_factors(settings: Settings) -> Array:
    """Return the factors on the standard deviations of y, x, angle, log scale and log brightness.

    Parameters
    ----------
    settings : Settings
        If `estimate_pose` is off, the factors hold the angle and the scale at their initial values.

    Returns
    -------
    (5,) ndarray
    """
    return np.array([1, 1, 1, 1, 1] if settings.estimate_pose else [1, 1, 0.01, 0.01, 1])


@dataclass(frozen=True)
class Regime:
    """One level of process noise. A mixture of low and high levels gives the heavy tails of real spine growth.

    Attributes
    ----------
    pose_covariance : (5, 5) ndarray
        Of one step in y, x, angle, log scale and log brightness.
    shape_frames : float
        In one step, the shape changes as much as in this many frames of the training data.
    """

    pose_covariance: Array
    shape_frames: float

    def apply_settings(self, settings: Settings) -> Regime:
        """Return a copy without the changes of pose that `settings` disable."""
        factors = get_pose_sigma_factors(settings)
        return Regime(self.pose_covariance * factors * factors[:, None], self.shape_frames)

    def scale_to_interval(self, frame_count: float) -> Regime:
        """Return the regime of a random walk over `frame_count` steps, which need not be a whole number."""
        return Regime(self.pose_covariance * frame_count, self.shape_frames * frame_count)


class Transition(NamedTuple):
    """The predictive density of one particle set under one regime.

    Attributes
    ----------
    retention : (state_size,) ndarray
        The autoregressive coefficient of each element of the state.
    mean_density : KernelDensity
        The prediction from the mean of the parents.
    log_weights : (parent_count, kernel_count) ndarray
        The kernels' log weights for each parent.
    """

    retention: Array
    mean_density: KernelDensity
    log_weights: Array


class Dynamics(Protocol):
    """A transition model with one or more regimes."""

    def build_transitions(self, particles: ParticleSet) -> Sequence[Transition]:
        """Predict the next frame.

        Parameters
        ----------
        particles : ParticleSet
            One mode of the previous frame's posterior.

        Returns
        -------
        sequence of Transition
            One for each regime.
        """


@dataclass(frozen=True)
class TemporalDynamics:
    """Dynamics in which the shape follows the temporal prior (thesis Eq. 3.7), and the pose a random walk.

    Attributes
    ----------
    prior : ShapePrior
    regimes : sequence of Regime
    """

    prior: ShapePrior
    regimes: Sequence[Regime]

    def build_transitions(self, particles: ParticleSet) -> list[Transition]:
        """Predict from the training pairs that are nearest to `particles`. See `Dynamics.build_transitions`."""
        return self._process.build_transitions(
            particles, *self.prior.find_nearest_pairs(particles.centres, particles.weights)
        )

    @cached_property
    def _process(self) -> _AutoregressiveProcess:
        prior = self.prior
        return _AutoregressiveProcess(self.regimes, prior.persistence, prior.kernel_size, prior.before.shape[1])


@dataclass(frozen=True)
class StaticDynamics:
    """Dynamics in which the shape is independent of the previous one (thesis Eq. 2.31), and the pose a random walk.

    Attributes
    ----------
    shapes : (shape_count, mode_count) float64 ndarray
        The centres of the kernel density.
    kernel_size : float
        Its σ.
    regimes : sequence of Regime
    """

    shapes: Array
    kernel_size: float
    regimes: Sequence[Regime]

    def build_transitions(self, particles: ParticleSet) -> list[Transition]:
        """Predict with equal weights on all the shapes. See `Dynamics.build_transitions`."""
        shapes = self.shapes
        log_weights = np.full((len(particles.centres), len(shapes)), -np.log(len(shapes)))
        return self._process.build_transitions(particles, shapes, shapes, log_weights, log_weights[:1])

    @cached_property
    def _process(self) -> _AutoregressiveProcess:
        return _AutoregressiveProcess(self.regimes, 0.0, self.kernel_size, self.shapes.shape[1])


class _AutoregressiveProcess:
    """The retention and the process noise of each regime, for shapes whose kernels have σ and ρ as in `ShapePrior`."""

    def __init__(self, regimes: Sequence[Regime], persistence: float, kernel_size: float, mode_count: int) -> None:
        state_size = FIRST_MODE + mode_count
        self._retentions = np.ones((len(regimes), state_size))
        self._retentions[:, LOG_SCALE] = PARAMETERS.log_scale_retention
        self._retentions[:, SHAPE] = [[persistence**regime.shape_frames] for regime in regimes]
        self._covariance_retentions = self._retentions[:, :, None] * self._retentions[:, None]
        self._noise_covariances = kernel_size**2 * (1 - self._covariance_retentions) * np.eye(state_size)
        self._noise_covariances[:, :FIRST_MODE, :FIRST_MODE] = [regime.pose_covariance for regime in regimes]

    def build_transitions(
        self, particles: ParticleSet, before: Array, after: Array, log_weights: Array, pooled_log_weights: Array
    ) -> list[Transition]:
        """Return a transition for each regime, given the results of `ShapePrior.find_nearest_pairs`."""
        retentions = self._retentions
        centres = np.zeros((len(retentions), len(after), retentions.shape[1]))
        centres[..., SHAPE] = after - retentions[:, -1:, None] * before
        covariances = particles.component_covariance * self._covariance_retentions + self._noise_covariances
        roots = compute_inverse_root(covariances)
        whitened_centres = centres @ roots
        offsets = particles.mean * retentions[:, None]
        return [
            Transition(
                retentions[k],
                KernelDensity(
                    centres[k], pooled_log_weights, offsets[k], covariances[k], roots[k], whitened_centres[k]
                ),
                log_weights,
            )
            for k in range(len(retentions))
        ]
