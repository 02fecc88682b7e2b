"""A fixed-lag Rauch-Tung-Striebel smoother, in which later frames revise earlier estimates."""

from collections import deque
from typing import NamedTuple

from spinetrace.core.inference.presence import PresenceChain
from spinetrace.core.numerics.compiled import Array


class Estimate(NamedTuple):
    """A summary of one frame's posterior.

    Attributes
    ----------
    state : (state_size,) ndarray
        The weighted mean of the heaviest mode (thesis Eq. 3.15).
    covariance : (state_size, state_size) ndarray
        Of that mode.
    mode_weight : float
        The posterior probability that agrees with that mode.
    presence : float
        The probability that the object is present.
    effective_particles : float
        The effective sample size.
    relative_residual : float
        The fraction of the object's intensity that its curve does not explain.
    secondary_modes : tuple of (float, ndarray)
        The weight and the mean state of each other mode.
    """

    state: Array
    covariance: Array
    mode_weight: float
    presence: float
    effective_particles: float
    relative_residual: float
    secondary_modes: tuple[tuple[float, Array], ...] = ()


class BackwardLink(NamedTuple):
    """The dependence between an estimate and the previous one.

    Attributes
    ----------
    backward : ((state_size, state_size) ndarray, (state_size,) ndarray) or None
        The gain G and offset h such that the previous state's mean, given this state z, is G z + h. None if the
        states are independent.
    presence : PresenceChain
        For the interval between the two frames.
    """

    backward: tuple[Array, Array] | None
    presence: PresenceChain


class Smoother:
    """A queue of one object's filtered estimates, in the order of tracking, which are smoothed as they leave it."""

    def __init__(self) -> None:
        self._queue: deque[tuple[int, Estimate, BackwardLink]] = deque()

    def add_estimate(self, frame: int, estimate: Estimate, link: BackwardLink) -> None:
        """Append the next frame.

        Parameters
        ----------
        frame : int
        estimate : Estimate
            Its filtered posterior.
        link : BackwardLink
            Connects this estimate to the preceding one in the queue.
        """
        self._queue.append((frame, estimate, link))

    def discard_latest(self, frame_count: int) -> None:
        """Remove the `frame_count` newest estimates, so that those frames can be filtered again."""
        for _ in range(frame_count):
            self._queue.pop()

    @property
    def latest(self) -> Estimate:
        """The newest filtered estimate."""
        return self._queue[-1][1]

    def pop_smoothed(self, frames: set[int]) -> dict[int, Estimate]:
        """Remove the oldest estimates, and return them smoothed by all the later ones.

        Parameters
        ----------
        frames : set of int
            Those in the queue must be its oldest. Others are ignored.

        Returns
        -------
        dict of int to Estimate
            By frame. Only `state` and `presence` are smoothed.
        """
        smoothed = {}
        successor: tuple[Estimate, BackwardLink] | None = None
        for frame, estimate, link in reversed(self._queue):
            if successor:
                estimate = _smooth_estimate(estimate, *successor)
            successor = estimate, link
            if frame in frames:
                smoothed[frame] = estimate
        for _ in smoothed:
            self._queue.popleft()
        return smoothed


def _smooth_estimate(filtered: Estimate, next_smoothed: Estimate, next_link: BackwardLink) -> Estimate:
    """Apply one backward step to the state and the presence."""
    state = filtered.state
    if next_link.backward:
        gain, offset = next_link.backward
        state = gain @ next_smoothed.state + offset
    presence = next_link.presence.smooth_probability(filtered.presence, next_smoothed.presence)
    return filtered._replace(state=state, presence=presence)
