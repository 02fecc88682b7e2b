"""The relative pose prior of a group, from the moments of its curves (paper Eq. 11 and 12).

Positions are complex numbers, y + ix. An orientation θ is represented as e·exp(2iθ), with e the elongation. That is
continuous at θ = π, and vanishes for a round shape, which has no orientation.

Derivatives are propagated in forward mode. A "dual" array has a value in column 0, and its derivatives with respect to
the state in the other columns.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from spinetrace.core.levelset.energy import EnergyAccumulator
from spinetrace.core.levelset.group import add_chained_terms
from spinetrace.core.levelset.space import ANGLE, ComponentLinearisation, Linearisation
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.priors.density import KernelDensity

_STEP_WIDTH = 0.35  # grid pixels: the scale of the logistic step H
_FIRST_ANGLE_WEIGHT = 0.02  # lets the first component's angle orient a group whose centroids coincide


@dataclass(frozen=True, eq=False)
class RelativePose:
    """A kernel density over the moment poses of a group, as an energy term.

    Attributes
    ----------
    poses : (example_count, 5 × component_count) ndarray
        The result of `compute_moment_pose` for each training example.
    widths : (5 × component_count,) ndarray
        The kernel's standard deviations: σ / √Q in Eq. 11.
    arrangement : (component_count, 2) ndarray
        The mean centroids, which define the orientation of the group.
    """

    poses: Array
    widths: Array
    arrangement: Array

    @cached_property
    def _density(self) -> KernelDensity:
        log_weights = np.full((1, len(self.poses)), -np.log(len(self.poses)))
        offsets = np.zeros((1, len(self.widths)))
        return KernelDensity.from_covariance(self.poses, log_weights, offsets, np.diag(self.widths**2))

    def add_to(self, accumulator: EnergyAccumulator, linearisation: Linearisation, states: Array) -> None:
        """Add the energy, with the moment pose expanded to first order in the state. See `Term.add_to`."""
        pose, jacobian = compute_moment_pose(linearisation, self.arrangement)
        changes = states - linearisation.state
        add_chained_terms(accumulator, [self._density], linearisation._replace(state=pose), jacobian, changes)


def compute_moment_pose(linearisation: Linearisation, arrangement: Array) -> tuple[Array, Array]:
    """Compute each component's pose after the group as a whole is normalised in position, scale and angle.

    Parameters
    ----------
    linearisation : Linearisation
        Of a group.
    arrangement : (component_count, 2) ndarray
        The reference centroids, to which the group is rotated.

    Returns
    -------
    pose : (5 × component_count,) ndarray
        For each component: its log fraction of the area, its centroid (y, x), and its orientation (real, imaginary).
    jacobian : (5 × component_count, state_size) ndarray
        With respect to the state. This is Eq. 12 with its M^θ terms.
    """
    moments = np.stack([_compute_moments(component) for component in linearisation.components], axis=1)
    area, first_moment, second_moment, radial_moment = moments
    centroid = _divide_duals(first_moment, area)
    variance = _divide_duals(radial_moment, area) - _multiply_duals(centroid, centroid.conj())
    central_moment = _divide_duals(second_moment, area) - _multiply_duals(centroid, centroid)
    orientation = _divide_duals(central_moment, variance)

    total_area = area.sum(0, keepdims=True)
    group_size = np.sqrt(total_area[:, :1]) * np.c_[1, 0.5 * total_area[:, 1:] / total_area[:, :1]]
    group_centroid = _divide_duals(first_moment.sum(0, keepdims=True), total_area)
    position = _divide_duals(centroid - group_centroid, group_size)

    # The argument of this inner product is the Procrustes rotation from the arrangement to the positions.
    direction = (arrangement @ [1, -1j]) @ position
    direction[[0, 1 + ANGLE]] += _FIRST_ANGLE_WEIGHT * np.exp(1j * linearisation.state[ANGLE]) * np.array([1, 1j])
    angle_derivatives = (direction[1:] / direction[0]).imag
    inverse_rotation = np.exp(-1j * np.angle(direction[0])) * np.r_[1, -1j * angle_derivatives][None]
    position = _multiply_duals(position, inverse_rotation)
    orientation = _multiply_duals(orientation, _multiply_duals(inverse_rotation, inverse_rotation))

    area_fraction = _divide_duals(area, total_area).real
    log_fraction = np.c_[np.log(area_fraction[:, :1]), area_fraction[:, 1:] / area_fraction[:, :1]]
    pose = np.stack([log_fraction, position.real, position.imag, orientation.real, orientation.imag], axis=1)
    pose = pose.reshape(-1, pose.shape[2])
    return pose[:, 0].copy(), pose[:, 1:]


def compute_mean_arrangement(linearisations: Sequence[Linearisation]) -> Array:
    """Average the normalised centroids of the components over several groups.

    Parameters
    ----------
    linearisations : sequence of Linearisation
        Of groups whose first components are all at angle 0.

    Returns
    -------
    (component_count, 2) ndarray
    """
    centroids = []
    for linearisation in linearisations:
        pose, _ = compute_moment_pose(linearisation, np.zeros((len(linearisation.components), 2)))
        centroids.append(pose.reshape(-1, 5)[:, 1:3])
    return np.asarray(np.mean(centroids, axis=0))


def _compute_moments(component: ComponentLinearisation) -> Array:
    """Return the duals of ∫ H(−φ) × (1, p, p², |p|²), with p the complex position."""
    linearisation = component.linearisation
    pixel_indices = np.indices(linearisation.distance.shape)
    positions = np.tensordot([1, 1j] @ linearisation.to_image[:, :2], pixel_indices, 1).ravel()
    positions += [1, 1j] @ linearisation.to_image[:, 2]
    inside = 0.5 - 0.5 * np.tanh(linearisation.distance.ravel().astype(float) / (2 * _STEP_WIDTH)) + 1e-9
    inside_jacobian = -(inside * (1 - inside) / _STEP_WIDTH)[:, None] * linearisation.basis
    monomials = np.stack([np.ones_like(positions), positions, positions**2, np.abs(positions) ** 2])
    integrands = linearisation.scale**2 * monomials
    derivatives = integrands.real @ inside_jacobian + 1j * (integrands.imag @ inside_jacobian)
    return np.asarray(np.c_[integrands @ inside, derivatives @ component.jacobian])


def _multiply_duals(a: Array, b: Array) -> Array:
    """Return a × b, with derivatives by the product rule."""
    return np.asarray(np.c_[a[:, :1] * b[:, :1], a[:, 1:] * b[:, :1] + a[:, :1] * b[:, 1:]])


def _divide_duals(a: Array, b: Array) -> Array:
    """Return a / b, with derivatives by the quotient rule."""
    return _multiply_duals(a, np.c_[1 / b[:, :1], -b[:, 1:] / b[:, :1] ** 2])
