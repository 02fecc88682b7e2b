"""The recursive filter of one object. A model subclasses `Track` to supply the object's appearance."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from spinetrace.core.image.segmentation import PresenceState
from spinetrace.core.inference.evolution import StepCallback
from spinetrace.core.inference.filter import FilterStep, ParticleFilter, ProposalMode, select_map_estimate
from spinetrace.core.inference.particles import ParticleSet
from spinetrace.core.inference.presence import PresenceChain
from spinetrace.core.inference.sampler import ShapeClass, sample_modes
from spinetrace.core.inference.smoother import BackwardLink, Estimate, Smoother
from spinetrace.core.levelset.energy import Term
from spinetrace.core.levelset.group import AnyShapeSpace
from spinetrace.core.levelset.space import POSITION
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.settings import Settings
from spinetrace.core.tracking.candidates import CandidateMask
from spinetrace.core.tracking.interval import TrackingInterval

MAX_SMOOTHER_FRAME_COUNT = 100
"""An upper bound on the number of frames that the smoother holds."""
_INDEPENDENT_PRESENCE = PresenceChain(0.5, 0.5)


class CurveObserver(Protocol):
    """A callback that displays intermediate curves."""

    def __call__(self, spine: int, frame: int, space: AnyShapeSpace, states: Array) -> None:
        """Receive one state after each step of its evolution, and all particles after each frame."""


class StateSpaceModel(Protocol):
    """The shape space of an object, and the dynamics of its shape and presence."""

    settings: Settings
    space: AnyShapeSpace
    particle_filter: ParticleFilter
    presence_model: PresenceChain
    regime_probabilities: list[float]


class Observation(NamedTuple):
    """The evidence from one frame about an object, other than its shape.

    Attributes
    ----------
    presence_logit : float or None
        The log likelihood ratio for presence. None if presence is not tested.
    relative_residual : float
        The fraction of the object's intensity that the curve does not explain.
    is_reliable : bool
        If False, the track keeps its previous shape.
    presence : float or None
        The presence probability, if it was already inferred from all frames. It overrides `presence_logit`.
    """

    presence_logit: float | None
    relative_residual: float
    is_reliable: bool = True
    presence: float | None = None


class Track[AnalysedFrame](ABC):
    """The filter for one object, or for a group of objects that share one state.

    Parameters
    ----------
    intervals : mapping of int to TrackingInterval
        Keyed by index into `object_numbers`. All cover the same frames.
    object_numbers : sequence of int
        The objects in the state. Most tracks have one.
    state_space_model : StateSpaceModel
        The shape space and the dynamics.
    observer : CurveObserver or None
        Receives the intermediate curves.

    Attributes
    ----------
    modes : list of ParticleSet
        The posterior, in descending order of mass. Empty before the first update.
    presence : float
        The filtered probability that the object is present.
    elapsed_steps : float
        The time from `previous_frame` to `frame`, in time steps.
    """

    rng: np.random.Generator

    def __init__(
        self,
        intervals: Mapping[int, TrackingInterval],
        object_numbers: Sequence[int],
        state_space_model: StateSpaceModel,
        observer: CurveObserver | None,
    ) -> None:
        self.intervals = intervals
        self.object_numbers = object_numbers
        self._state_space_model = state_space_model
        self._observer = observer
        self.frames = next(iter(intervals.values())).frames
        self.frame = self.previous_frame = self.frames[0]
        self.modes: list[ParticleSet] = []
        self.presence = 1.0
        self.elapsed_steps = 1.0
        self.smoother = Smoother()
        self._velocity = np.zeros(2)
        self._predicted_state_change = np.zeros(state_space_model.space.state_size)

    @abstractmethod
    def get_energy_terms(self) -> list[Term]:
        """Return the terms of a curve's energy in the current frame, excluding the shape prior."""

    @abstractmethod
    async def fit_initial_classes(self) -> Sequence[ShapeClass]:
        """Return the MAP curve of each shape class, for a track that has no posterior yet."""

    @abstractmethod
    async def propose_modes(self, terms: Sequence[Term]) -> Sequence[ProposalMode]:
        """Return the curve that each posterior mode evolves to under the energy `terms`, for each regime."""

    @abstractmethod
    def observe_presence(self, step: FilterStep) -> Observation:
        """Return the evidence that the object is present, given the shapes in `step`."""

    @abstractmethod
    def create_candidates(
        self, frame: int, analysed_frame: AnalysedFrame, estimate: Estimate
    ) -> Iterator[tuple[TrackingInterval, CandidateMask]]:
        """Yield the interval and the candidate mask of each object.

        Parameters
        ----------
        frame : int
            The current frame or an earlier one.
        analysed_frame : AnalysedFrame
            The preprocessed data of that frame.
        estimate : Estimate
            The smoother's result for that frame.
        """

    @property
    def is_new(self) -> bool:
        """Whether the track has not been updated yet."""
        return not self.modes

    @property
    def needs_initialization(self) -> bool:
        """Whether the next step fits from scratch instead of propagating the posterior."""
        return self.is_new

    def predict_state(self, frame: int, elapsed_steps: float, state_change: Array) -> None:
        """Advance to a new frame, by a known state change plus the estimated velocity.

        Parameters
        ----------
        frame : int
            The new frame.
        elapsed_steps : float
            The time since the current frame, in time steps.
        state_change : ndarray, shape (state_size,)
            The known change, such as drift. The velocity is added to it in place.
        """
        state_change[POSITION] += self._velocity
        self.shift_modes(frame, elapsed_steps, state_change)

    def shift_modes(self, frame: int, elapsed_steps: float, state_change: Array) -> None:
        """Advance to a new frame by exactly `state_change`.

        Parameters
        ----------
        frame : int
            The new frame.
        elapsed_steps : float
            The time since the current frame, in time steps.
        state_change : ndarray, shape (state_size,)
            Added to every particle.
        """
        self.previous_frame = self.frame
        self.frame = frame
        self.elapsed_steps = elapsed_steps
        self._predicted_state_change = state_change
        self.modes = [mode.shift_states(state_change) for mode in self.modes]

    async def compute_filter_step(self, user_state: PresenceState | None) -> FilterStep:
        """Compute the posterior of the shape in the current frame, for `update_posterior`.

        Parameters
        ----------
        user_state : PresenceState or None
            The state that the user has set in this frame, if any.
        """
        if self.needs_initialization:
            return await self._compute_initial_step()
        return await self._compute_recursive_step(self.get_energy_terms())

    def update_posterior(self, step: FilterStep, user_state: PresenceState | None) -> None:
        """Update the presence, adopt `step` if the object is visible, and pass the estimate to the smoother.

        Parameters
        ----------
        step : FilterStep
            The result of `compute_filter_step`.
        user_state : PresenceState or None
            The state that the user has set in this frame, if any.
        """
        if on_states := self.create_state_callback():
            on_states(np.concatenate([mode.centres for mode in step.modes]))
        observation = self.observe_presence(step)
        chain = self._state_space_model.presence_model.scale_to_interval(self.elapsed_steps)
        backward = None
        if self.is_new:
            self.modes = step.modes
        elif user_state == "absent":
            self.presence = 1e-6
        elif observation.presence is not None:
            self.presence = observation.presence
            chain = _INDEPENDENT_PRESENCE
        elif observation.presence_logit is not None:
            self.presence = chain.update_probability(
                self.presence, observation.presence_logit * (user_state != "unobservable")
            )
        if self.presence <= 0.5:
            # The last shape is retained, so that the curve does not adapt to the background.
            self._velocity = np.zeros(2)
        elif observation.is_reliable and user_state != "unobservable":
            self.accept_step(step)
            backward = step.backward
        self._add_estimate(backward, chain, observation.relative_residual)

    async def skip_frame(self, prior_terms: Sequence[Term]) -> None:
        """Advance by the dynamics alone, as for a frame with no data.

        Parameters
        ----------
        prior_terms : sequence of Term
            The energy terms that do not depend on the image.
        """
        step = await self._compute_recursive_step(prior_terms)
        self.modes = step.modes
        self._add_estimate(
            step.backward, self._state_space_model.presence_model.scale_to_interval(self.elapsed_steps), 0.0
        )

    def _add_estimate(
        self, backward: tuple[Array, Array] | None, chain: PresenceChain, relative_residual: float
    ) -> None:
        """Summarize the posterior in the current frame for the smoother."""
        backward = backward and (backward[0], backward[1] - self._predicted_state_change)
        main_mode = self.modes[0]
        other_modes = tuple((math.exp(mode.log_mass), mode.mean) for mode in self.modes[1:])
        mode_weight = 1 - sum(weight for weight, _ in other_modes)
        estimate = Estimate(
            main_mode.mean,
            main_mode.covariance.astype(np.float32),  # the smoother holds many
            mode_weight,
            self.presence,
            main_mode.effective_size,
            relative_residual,
            other_modes,
        )
        self.smoother.add_estimate(self.frame, estimate, BackwardLink(backward, chain))

    def accept_step(self, step: FilterStep) -> None:
        """Store the modes of `step` as the posterior, and update the velocity from the innovation."""
        innovation = (step.modes[0].mean - self.modes[0].mean)[POSITION]
        self.modes = step.modes
        self._velocity = self._state_space_model.settings.momentum * (self._velocity + innovation)

    def create_state_callback(self) -> StepCallback | None:
        """Return a function that passes states to the observer for each object, or None without an observer."""
        if self._observer is None:
            return None
        callbacks = [
            partial(self._observer, number, self.frame, self._state_space_model.space) for number in self.object_numbers
        ]
        return lambda states: [callback(states) for callback in callbacks]

    async def _compute_initial_step(self) -> FilterStep:
        """Return the posterior with no previous frame: MCMC samples, or the MAP state without a particle filter."""
        settings = self._state_space_model.settings
        particle_filter = self._state_space_model.particle_filter
        classes = await self.fit_initial_classes()
        if settings.method == "particle":
            modes = sample_modes(
                classes,
                self.get_energy_terms(),
                chain_count=settings.particles,
                step_count=settings.sampler_steps,
                noise_fraction=particle_filter.noise_fraction,
                max_mode_count=particle_filter.max_mode_count,
                rng=self.rng,
                on_step=self.create_state_callback(),
            )
        else:
            best_class = max(classes, key=lambda shape_class: shape_class.log_posterior)
            modes = [ParticleSet.from_state(best_class.map_estimate.state)]
        return FilterStep(modes, 0.0, {}, None)

    async def _compute_recursive_step(self, terms: Sequence[Term]) -> FilterStep:
        """Return the posterior that follows from the previous one under the energy `terms`."""
        proposals = await self.propose_modes(terms)
        if self._state_space_model.settings.method == "particle":
            return await self._state_space_model.particle_filter.propagate_particles(proposals, terms, self.rng)
        return select_map_estimate(proposals)
