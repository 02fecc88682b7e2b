"""Survival of spines whose loss is known only to lie between two observations.

This is the one estimator for a dendrite, a cohort, an animal and a group. It is the nonparametric maximum likelihood
estimate for interval-censored data (Turnbull 1976). It equals the surviving fraction at every time at which the state
of each spine is known, and the Kaplan-Meier estimate if observations are missing only at the end.
"""

import numpy as np
from scipy.optimize import nnls

from spinetrace.core.numerics.compiled import Array

_MAX_ITERATIONS = 100  # Newton's method needs about 10
_STEP_SIZES = 0.5 ** np.arange(30)
_MIN_PROBABILITY = 1e-6  # a smaller probability is the rounding error of 0


def estimate_survival(last_present: Array, first_absent: Array, time_count: int, weights: Array | None = None) -> Array:
    """Return the probability of surviving to each time.

    Parameters
    ----------
    last_present : (spines,) int
        Index of the last time at which each spine was observed before its loss.
    first_absent : (spines,) int
        Index of the time at which it was observed absent, or `time_count` if it never was.
    time_count : int
        Number of times.
    weights : (spines,) float, optional
        Positive weight of each spine. By default they are equal.

    Returns
    -------
    (time_count,) float
        NaN where the data do not determine it: after the last observation of a survivor, and between two
        observations that enclose a loss.
    """
    if not len(last_present):
        return np.full(time_count, np.nan)
    intervals, inverse = np.unique(np.column_stack([last_present + 1, first_absent]), axis=0, return_inverse=True)
    starts, stops = intervals.T
    # Only the innermost intervals, which contain no other start or stop, can have probability.
    support_stops = np.unique(stops)
    sorted_starts = np.unique(starts)
    support_starts = sorted_starts[np.searchsorted(sorted_starts, support_stops, "right") - 1]
    support_starts, first_indices = np.unique(support_starts, return_index=True)
    support_stops = support_stops[first_indices]
    contains = (starts[:, None] <= support_starts) & (support_stops <= stops[:, None])
    probabilities = _maximize_likelihood(contains, np.bincount(inverse.ravel(), weights))
    tails = np.r_[probabilities[::-1].cumsum()[::-1], 0]
    times = np.arange(time_count)
    upper = tails[np.searchsorted(support_stops, times, "right")]
    lower = tails[np.searchsorted(support_starts, times, "right")]
    return np.where(upper - lower < _MIN_PROBABILITY, upper.round(9), np.nan)


def compute_survival(states: Array) -> tuple[Array, Array, Array]:
    """Return the survival of the spines that are present at their first time, up to their first absence.

    Parameters
    ----------
    states : (spines, times) float
        1 for present, 0 for absent, NaN for not observed.

    Returns
    -------
    at_risk, lost : (times,) int
        The spines that are observed and were never absent before, and those of them that are absent.
    survival : (times,) float
        See `estimate_survival`.
    """
    cohort = states[states[:, 0] == 1]
    times = np.arange(states.shape[1])
    first_absent = np.where(cohort == 0, times, len(times)).min(1)
    is_surviving = (cohort == 1) & (times < first_absent[:, None])
    last_present = np.where(is_surviving, times, 0).max(1)
    lost = np.bincount(first_absent, minlength=len(times) + 1)[:-1]
    return is_surviving.sum(0) + lost, lost, estimate_survival(last_present, first_absent, len(times))


def average_survival(curves: Array) -> Array:
    """Return the mean of survival curves, in which every unit has equal weight.

    It is the arithmetic mean at each time at which no curve is NaN. Unlike the mean of the remaining curves, it cannot
    increase when a unit drops out.

    Parameters
    ----------
    curves : (units, times) float
        The survival of each unit, or NaN where it is unknown. A curve is 1 before its first value.

    Returns
    -------
    (times,) float
        See `estimate_survival`.
    """
    time_count = curves.shape[1]
    unit_intervals = []
    for curve in curves:
        times = np.flatnonzero(np.isfinite(curve))
        probabilities = -np.diff(np.r_[1, curve[times], 0])
        unit_intervals.append(np.column_stack([np.r_[-1, times], np.r_[times, time_count], probabilities]))
    intervals = np.vstack(unit_intervals)
    last_present, first_absent, weights = intervals[intervals[:, 2] > 0].T
    return estimate_survival(last_present.astype(int), first_absent.astype(int), time_count, weights)


def _maximize_likelihood(contains: Array, counts: Array) -> Array:
    """Maximize Σ counts × log(contains @ p) over probabilities p, by the constrained Newton method (Wang 2007)."""
    weights = counts / counts.sum()
    probabilities = weights @ (contains / contains.sum(1, keepdims=True))
    target = np.r_[np.zeros(len(weights)), 1]
    for _ in range(_MAX_ITERATIONS):
        likelihoods = contains @ probabilities
        matrix = np.sqrt(weights)[:, None] * (contains / likelihoods[:, None] - 2)
        solution = nnls(np.vstack([matrix, np.ones(len(probabilities))]), target, maxiter=100 * len(target))[0]
        direction = solution / solution.sum() - probabilities
        ratios = 1 + _STEP_SIZES[:, None] * (contains @ direction / likelihoods)
        with np.errstate(divide="ignore"):
            improvements = np.log(ratios.clip(0)) @ weights
        if not improvements.max() > 1e-15:
            break
        probabilities = probabilities + _STEP_SIZES[improvements.argmax()] * direction
    return np.asarray(probabilities)
