"""The probability that a gain or a loss is one that a person would mark, from the evidence on both of its days."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from spinetrace.core.numerics.compiled import Array


class EventFeatures[T](NamedTuple):
    """The inputs of a logistic regression, or its coefficients.

    Attributes
    ----------
    intercept
        1.
    change_logit
        The logit of the change in the lifetime model's presence probability.
    neighbour_proximity
        On the day of absence: how probably a nearby head is, or hides, this spine.
    log_intensity_ratio
        The fluorescence at the site on the day of presence, over that at its registered position on the other day.
    """

    intercept: T
    change_logit: T
    neighbour_proximity: T
    log_intensity_ratio: T


@dataclass(frozen=True)
class Parameters:
    """The calibration of the events. `benchmarks/events.py` refits the coefficients to marked stacks."""

    coefficients: EventFeatures[float] = EventFeatures(-0.9, 0.29, -3.28, 0.24)  # noqa: RUF009
    min_probability: float = 0.17  # a less probable change is left to the user, and not counted
    change_range: tuple[float, float] = (0.02, 0.995)  # the lifetime model is overconfident beyond this
    log_intensity_ratio_range: tuple[float, float] = (-0.5, 1.5)


PARAMETERS = Parameters()


class SiteEvent(NamedTuple):
    """A change of one site between two keyframes in which its state is known.

    Attributes
    ----------
    present_index, absent_index : int
        The keyframes in which the spine is present and absent. It is a gain if the first is the later.
    features : EventFeatures
        The evidence for it.
    """

    present_index: int
    absent_index: int
    features: EventFeatures[float]

    @property
    def probability(self) -> float:
        """The probability that a person would mark this event."""
        return float(expit(np.dot(PARAMETERS.coefficients, self.features)))


def find_site_events(
    is_present: Array, is_absent: Array, presence: Array, neighbour_proximities: Array, log_intensities: Array
) -> Iterator[SiteEvent]:
    """Yield the gains and losses of one site, in order of time. Keyframes with neither state are skipped.

    Parameters
    ----------
    is_present, is_absent : ndarray of bool, shape (keyframes,)
        The states.
    presence : ndarray, shape (keyframes,)
        The lifetime model's posterior probability.
    neighbour_proximities, log_intensities : ndarray, shape (keyframes,)
        As in `SiteEvidence`.
    """
    for before, after in pairwise(np.flatnonzero(is_present | is_absent).tolist()):
        if is_present[before] == is_present[after]:
            continue
        present, absent = (before, after) if is_present[before] else (after, before)
        change = np.clip(presence[present] - presence[absent], *PARAMETERS.change_range)
        log_ratio = np.clip(log_intensities[present] - log_intensities[absent], *PARAMETERS.log_intensity_ratio_range)
        yield SiteEvent(present, absent, EventFeatures(1.0, logit(change), neighbour_proximities[absent], log_ratio))


def find_unsettled_absences(events: list[SiteEvent], is_present: Array, is_user_absent: Array) -> Array:
    """Return the keyframes whose absence implies an improbable event, as bool of shape (keyframes,).

    Parameters
    ----------
    events : list of SiteEvent
        Of one site.
    is_present : ndarray of bool, shape (keyframes,)
        Where the spine is present. All keyframes between two of these have the same result.
    is_user_absent : ndarray of bool, shape (keyframes,)
        Where the user set the state to absent. The result is False for the whole gap that contains such a keyframe.
    """
    gap_indices = np.where(is_present, -1, is_present.cumsum())
    improbable = [event.absent_index for event in events if event.probability < PARAMETERS.min_probability]
    return np.isin(gap_indices, np.setdiff1d(gap_indices[improbable], gap_indices[is_user_absent]))
