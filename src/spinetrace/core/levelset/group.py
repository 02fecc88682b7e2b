"""Several coupled curves, the components of a group, as one state (paper Eq. 3).

The state holds the first component's pose, the other components' poses relative to it, and then the coefficients of
each. Every component is aligned separately, on its own shape grid.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from spinetrace.core.levelset.energy import EnergyAccumulator, Term, evaluate_terms
from spinetrace.core.levelset.space import (
    ANGLE,
    FIRST_MODE,
    LOG_SCALE,
    POSITION,
    ComponentLinearisation,
    Linearisation,
    ShapeSpace,
)
from spinetrace.core.numerics.compiled import Array, jit_nogil
from spinetrace.core.numerics.imaging import compose_affines, invert_affine
from spinetrace.core.numerics.patch import Patch

POSE = slice(0, LOG_SCALE + 1)
"""The y, x, angle and log scale of a state."""
_OUTSIDE_DISTANCE = np.float32(5.0)  # grid pixels: the value of φ beyond every component's window


@dataclass(frozen=True, eq=False)
class GroupSpace:
    """The shape space of a group. Its φ is that of the union of the components: the minimum of theirs.

    Attributes
    ----------
    components : tuple of ShapeSpace
    units : (component_count − 1, 4) ndarray
        The y and x in grid pixels, angle in radians and log scale that 1 in the state's relative poses stands for.
    """

    components: tuple[ShapeSpace, ...]
    units: Array

    @cached_property
    def mode_spans(self) -> list[slice]:
        """The slice of the state that holds each component's coefficients."""
        mode_counts = [component.state_size - FIRST_MODE for component in self.components]
        ends = FIRST_MODE + self.units.size + np.cumsum(mode_counts)
        return [slice(int(end) - mode_count, int(end)) for end, mode_count in zip(ends, mode_counts, strict=True)]

    @property
    def state_size(self) -> int:
        """The length of the group's state vector."""
        return int(self.mode_spans[-1].stop)

    @property
    def grid_shape(self) -> tuple[int, ...]:
        """The (height, width) of the first component's shape grid."""
        return self.components[0].grid_shape

    def build_affine(self, state: Array) -> Array:
        """Return the (2, 3) affine from the first component's shape grid to the image."""
        return self.components[0].build_affine(state)

    def split_state(self, state: Array) -> list[Array]:
        """Return each component's state in its own space, with an absolute pose."""
        return [self._compute_component_state(state, index)[0] for index in range(len(self.components))]

    def apply_poses(self, state: Array, poses: Array) -> Array:
        """Return a copy of a state with the components in given poses.

        Parameters
        ----------
        state : (state_size,) ndarray
        poses : (component_count, 4) ndarray
            The y, x, angle and log scale of each component in the image.
        """
        state = state.copy()
        state[POSE] = poses[0]
        state[FIRST_MODE : FIRST_MODE + self.units.size] = (compute_relative_poses(poses) / self.units).ravel()
        return state

    def compute_distance(self, coefficients: Array) -> Array:
        """Evaluate the union's φ with the first component in the identity pose.

        Parameters
        ----------
        coefficients : (state_size − FIRST_MODE,) ndarray
            The relative poses and the shape coefficients.

        Returns
        -------
        (height, width) float32 ndarray
            Cropped to the union, with a margin of 3 grid pixels.
        """
        return self.rasterize_distance(np.r_[np.zeros(FIRST_MODE), coefficients], 1.0, 3.0)[2]

    def rasterize_distance(self, state: Array, zoom: float | Array, margin: float) -> tuple[int, int, Array]:
        """Sample the union's φ, with the parameters and results of `ShapeSpace.rasterize_distance`."""
        crops = [
            Patch(*component.rasterize_distance(component_state, zoom, margin))
            for component, component_state in zip(self.components, self.split_state(state), strict=True)
        ]
        box = Patch.from_bounding_box(crops)
        distance = np.min([box.crop_patch(crop, _OUTSIDE_DISTANCE) for crop in crops], axis=0)
        return box.top, box.left, distance

    def linearise_curve(self, state: Array) -> Linearisation:
        """Expand the union's φ to first order, on the first component's window, extended to cover all of them.

        Parameters
        ----------
        state : (state_size,) float64 ndarray
            The expansion point.
        """
        components = []
        for index, space in enumerate(self.components):
            component_state, jacobian = self._compute_component_state(state, index)
            components.append(ComponentLinearisation(space.linearise_curve(component_state), jacobian))
        first = components[0].linearisation
        image_to_first = invert_affine(first.to_image)
        affines = [compose_affines(image_to_first, component.linearisation.to_image) for component in components]
        boxes = np.array(
            [
                _compute_bounding_box(affine, component.linearisation.distance.shape)
                for affine, component in zip(affines, components, strict=True)
            ]
        )
        corner = np.floor(boxes[:, 0].min(0))
        shape = tuple((np.ceil(boxes[:, 1].max(0)) - corner + 1).astype(int))
        union_to_first = np.column_stack([np.eye(2), corner])

        distance = np.full(shape, _OUTSIDE_DISTANCE)
        basis = np.zeros((math.prod(shape), len(state)), np.float32)
        for affine, (linearisation, jacobian) in zip(affines, components, strict=True):
            component_basis = linearisation.basis @ jacobian.astype(np.float32)
            to_component = compose_affines(invert_affine(affine), union_to_first)
            _merge_component(distance, basis, linearisation.distance, component_basis, to_component)
        to_image = compose_affines(first.to_image, union_to_first)
        return Linearisation(state, distance, basis, to_image, first.scale, tuple(components))

    def _compute_component_state(self, state: Array, index: int) -> tuple[Array, Array]:
        """Return one component's state, and its Jacobian with respect to the group's state."""
        span = self.mode_spans[index]
        component_state = np.r_[state[:FIRST_MODE], state[span]]
        jacobian = np.zeros((len(component_state), len(state)))
        jacobian[:FIRST_MODE, :FIRST_MODE] = np.eye(FIRST_MODE)
        jacobian[FIRST_MODE:, span] = np.eye(len(component_state) - FIRST_MODE)
        if index:
            pose_span = slice(FIRST_MODE + 4 * (index - 1), FIRST_MODE + 4 * index)
            units = self.units[index - 1]
            pose_jacobian = np.diag(units)
            pose_jacobian[POSITION, POSITION] = self.build_affine(state)[:, :2] * units[POSITION]
            offset = pose_jacobian @ state[pose_span]
            component_state[POSE] += offset
            jacobian[POSE, pose_span] = pose_jacobian
            jacobian[POSITION, ANGLE] = -offset[1], offset[0]
            jacobian[POSITION, LOG_SCALE] = offset[POSITION]
        return component_state, jacobian


AnyShapeSpace = ShapeSpace | GroupSpace


def compute_relative_poses(poses: Array) -> Array:
    """Express poses in the reference frame of the first.

    Parameters
    ----------
    poses : (component_count, 4) ndarray
        The y, x, angle and log scale of each component.

    Returns
    -------
    (component_count − 1, 4) ndarray
        For all but the first, with angles wrapped to ±π.
    """
    differences = poses[1:] - poses[0]
    positions = (differences[:, 0] + 1j * differences[:, 1]) * np.exp(-poses[0, LOG_SCALE] - 1j * poses[0, ANGLE])
    angles = np.angle(np.exp(1j * differences[:, ANGLE]))
    return np.column_stack([positions.real, positions.imag, angles, differences[:, LOG_SCALE]])


@dataclass(frozen=True)
class ComponentTerms:
    """An energy term of a group that applies other terms to one component.

    Attributes
    ----------
    index : int
        Of the component.
    terms : sequence of Term
        Functions of that component's state.
    """

    index: int
    terms: Sequence[Term]

    def add_to(self, accumulator: EnergyAccumulator, linearisation: Linearisation, states: Array) -> None:
        """Add the component's energy and its derivatives by the group's state. See `Term.add_to`."""
        component, jacobian = linearisation.components[self.index]
        add_chained_terms(accumulator, self.terms, component, jacobian, states - linearisation.state)


def add_chained_terms(
    accumulator: EnergyAccumulator, terms: Sequence[Term], inner: Linearisation, jacobian: Array, changes: Array
) -> None:
    """Add terms that depend on a linear function of the state, by the chain rule.

    Parameters
    ----------
    accumulator : EnergyAccumulator
        Over the outer state; modified in place.
    terms : sequence of Term
        Functions of the inner state, ``inner.state + jacobian @ change``.
    inner : Linearisation
    jacobian : (inner_size, state_size) ndarray
    changes : (n, state_size) ndarray
        The outer states minus their expansion point.
    """
    inner_states = inner.state + changes @ jacobian.T
    inner_sums = evaluate_terms(
        terms, inner, inner_states, gradient=accumulator.gradient.size > 0, hessian=accumulator.hessian.size > 0
    )
    accumulator.energy[:] += inner_sums.energy
    accumulator.gradient[:] += inner_sums.gradient @ jacobian
    if accumulator.hessian.size:
        accumulator.hessian[:] += jacobian.T @ inner_sums.hessian @ jacobian


def _compute_bounding_box(affine: Array, shape: tuple[int, ...]) -> Array:
    """Return the minimum and maximum (y, x) of a transformed grid, rounded so that floor and ceil are stable."""
    corners = np.array([(row, column, 1) for row in (0, shape[0] - 1) for column in (0, shape[1] - 1)]) @ affine.T
    return np.round([corners.min(0), corners.max(0)], 6)


@jit_nogil
def _merge_component(
    distance: Array, basis: Array, component_distance: Array, component_basis: Array, to_component: Array
) -> None:
    """Overwrite `distance` and `basis` with the component's, interpolated bilinearly, wherever its φ is lower."""
    height, width = component_distance.shape
    flat = component_distance.ravel()
    for row in range(distance.shape[0]):
        for column in range(distance.shape[1]):
            y = to_component[0, 0] * row + to_component[0, 1] * column + to_component[0, 2]
            x = to_component[1, 0] * row + to_component[1, 1] * column + to_component[1, 2]
            if not (-0.01 < y < height - 0.99 and -0.01 < x < width - 0.99):
                continue
            i, j = min(int(y), height - 2), min(int(x), width - 2)
            upper, lower = i * width + j, (i + 1) * width + j
            y_fraction, x_fraction = np.float32(y - i), np.float32(x - j)
            weight_00 = (1 - y_fraction) * (1 - x_fraction)
            weight_01 = (1 - y_fraction) * x_fraction
            weight_10 = y_fraction * (1 - x_fraction)
            weight_11 = y_fraction * x_fraction
            value = (
                weight_00 * flat[upper]
                + weight_01 * flat[upper + 1]
                + weight_10 * flat[lower]
                + weight_11 * flat[lower + 1]
            )
            if value < distance[row, column]:
                basis_row = basis[row * distance.shape[1] + column]
                distance[row, column] = value
                for k in range(len(basis_row)):
                    basis_row[k] = (
                        weight_00 * component_basis[upper, k]
                        + weight_01 * component_basis[upper + 1, k]
                        + weight_10 * component_basis[lower, k]
                    )
                    basis_row[k] += weight_11 * component_basis[lower + 1, k]
