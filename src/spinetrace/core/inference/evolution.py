"""Curve evolution: Gauss-Newton descent on a sum of energy terms (thesis Eq. 2.35 and 3.5)."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from spinetrace.core.levelset.energy import EnergyAccumulator, Term, evaluate_terms
from spinetrace.core.levelset.space import LOG_BRIGHTNESS, LOG_SCALE, Linearisation
from spinetrace.core.numerics.batching import batched
from spinetrace.core.numerics.compiled import Array, jit, to_unsigned
from spinetrace.core.numerics.matrices import compute_inverse_root
from spinetrace.core.priors.density import KernelDensity


class Parameters(NamedTuple):
    """The trust region and the backtracking of one step."""

    max_displacement: float = 2.0  # of the outline, in grid pixels: about the range of the data force
    max_log_brightness_step: float = 0.7  # the linearisation holds to a factor of two
    max_log_scale_step: float = 0.35  # a factor of two in area
    backtracking_factor: float = 0.35  # shortens a step that raised the energy


PARAMETERS = Parameters()


class Space(Protocol):
    """A parametrisation of curves by state vectors."""

    def linearise_curve(self, state: Array) -> Linearisation:
        """Expand φ to first order about a (state_size,) `state`."""


StepCallback = Callable[[Array], object]
"""Receives the (n, state_size) states of each iteration."""


class Minimum(NamedTuple):
    """A local minimum of the energy, with the Laplace approximation of the posterior there.

    Attributes
    ----------
    state : (state_size,) ndarray
    linearisation : Linearisation
        About the last evaluated state, one short step before `state`.
    energy : float
    root : (state_size, state_size) ndarray
        Upper triangular. ``root @ root.T`` is the inverse Hessian, the Gaussian's covariance.
    log_normaliser : float
        The logarithm of the Gaussian's normalising constant.
    data_energy : EnergyAccumulator
        All the terms but the prior, at ``linearisation.state``.
    """

    state: Array
    linearisation: Linearisation
    energy: float
    root: Array
    log_normaliser: float
    data_energy: EnergyAccumulator

    @property
    def log_evidence(self) -> float:
        """log ∫ exp(−energy), by Laplace's method."""
        return self.log_normaliser - self.energy


class NewtonStep(NamedTuple):
    """The minimum of a quadratic model of the energy about one state.

    Attributes
    ----------
    energy : float
        At that state.
    step : (state_size,) ndarray
        −hessian⁻¹ @ gradient.
    decrease : float
        The predicted decrease in energy, which is half the squared Newton decrement.
    root, log_normaliser
        As in `Minimum`.
    """

    energy: Array
    step: Array
    decrease: Array
    root: Array
    log_normaliser: Array


async def evolve_curve(
    space: Space,
    terms: Sequence[Term],
    prior: KernelDensity,
    initial_state: Array,
    max_iterations: int,
    on_step: StepCallback | None = None,
    tolerance: float = 2.0,
) -> Minimum:
    """Minimize one curve's energy by Gauss-Newton steps with backtracking, linearising again at each step.

    Parameters
    ----------
    space : Space
    terms : sequence of Term
        All the terms but the prior.
    prior : KernelDensity
        Separate, so that `Minimum.data_energy` can be combined with another prior.
    initial_state : (state_size,) float64 ndarray
    max_iterations : int
        The maximum number of energy evaluations, at least 1.
    on_step : callable, optional
        Called after the descent with each evaluated state, as a (1, state_size) array.
    tolerance : float
        Once the predicted decrease in energy is below this, one full step ends the descent.

    Returns
    -------
    Minimum
    """
    step_size = 1.0
    trajectory = []
    state = initial_state
    best: Minimum | None = None
    for iteration in range(1, max_iterations + 1):
        trajectory.append(state[None])
        linearisation = space.linearise_curve(state)
        data_energy = evaluate_terms(terms, linearisation, state[None], hessian=True)
        newton = await compute_newton_step(state, data_energy, prior)
        if best is None or newton.energy < best.energy:
            step = newton.step / _compute_step_excess(newton.step, linearisation.distance, linearisation.basis)
            energy = float(newton.energy)
            best = Minimum(state, linearisation, energy, newton.root, float(newton.log_normaliser), data_energy)
            if newton.decrease < tolerance:
                best = best._replace(energy=energy - float(newton.decrease))
                state = state + step
                break
            step_size = min(2 * step_size, 1.0)
        else:
            step_size *= PARAMETERS.backtracking_factor
        # No evaluation checks the last step, so it is halved.
        state = best.state + (step_size if iteration < max_iterations else 0.5 * step_size) * step
    if on_step:
        for states in trajectory:
            on_step(states)
    assert best
    return best._replace(state=state)


@batched
def compute_newton_step(state: Array, data_energy: EnergyAccumulator, prior: KernelDensity) -> NewtonStep:
    """Add the prior to the other energy terms, and minimize the quadratic model of their sum.

    Parameters
    ----------
    state : (state_size,) float64 ndarray
    data_energy : EnergyAccumulator
        All the terms but the prior, at `state` alone and with both derivatives. It is not modified.
    prior : KernelDensity
    """
    total = EnergyAccumulator(*[array.copy() for array in data_energy])
    prior.add_energy(total, state[:, None])
    root = compute_inverse_root(total.hessian)
    whitened_gradient = np.vecmat(total.gradient[:, 0], root)
    return NewtonStep(
        energy=total.energy[:, 0],
        step=-np.matvec(root, whitened_gradient),
        decrease=0.5 * np.vecdot(whitened_gradient, whitened_gradient),
        root=root,
        log_normaliser=np.log(math.sqrt(math.tau) * root.diagonal(0, 1, 2)).sum(1),
    )


@jit
def _compute_step_excess(step: Array, distance: Array, basis: Array) -> float:
    """Return the factor, at least 1, by which `step` exceeds the region in which the linearisation is accurate."""
    excess = 1.0
    if distance.size:
        for row in range(distance.shape[0]):
            for column in range(distance.shape[1]):
                if abs(distance[row, column]) < 1:
                    pixel = to_unsigned(row * distance.shape[1] + column)
                    displacement = 0.0
                    for k in range(len(step)):
                        displacement += basis[pixel, k] * step[k]
                    excess = max(excess, abs(displacement) / PARAMETERS.max_displacement)
        excess = max(excess, abs(step[LOG_BRIGHTNESS]) / PARAMETERS.max_log_brightness_step)
        excess = max(excess, abs(step[LOG_SCALE]) / PARAMETERS.max_log_scale_step)
    return excess
