"""Smooths a spine's class and neck length over time, while preserving persistent changes."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from spinetrace.core.numerics.compiled import Array


class Parameters(NamedTuple):
    """The parameters of the Markov chain of classes, and of the running median."""

    change_probability: float = 0.002  # that the class changes between two frames of one session
    session_change_probability: float = 0.3  # that the class is drawn anew between two sessions
    frame_weight: float = 1.0  # an exponent that tempers the likelihoods, in a series with one session
    outlier_fraction: float = 0.15  # of segmentations whose class is uninformative
    median_frame_count: int = 5


PARAMETERS = Parameters()
THREE_CLASS_PARAMETERS = Parameters(session_change_probability=0.1, frame_weight=0.5)
"""For spines stored with three classes, whose tables must not change."""


def smooth_class_probabilities(
    probabilities: Array, is_new_session: Array, parameters: Parameters = PARAMETERS
) -> Array:
    """Compute the posterior of a hidden Markov chain of classes, with the forward-backward algorithm.

    Parameters
    ----------
    probabilities : ndarray, shape (spines, frames, classes)
        The unsmoothed probabilities. NaN where there is no segmentation.
    is_new_session : ndarray of bool, shape (frames - 1,)
        Whether each step enters a new imaging session.
    parameters : Parameters
        The transition probabilities and the weight of a frame.

    Returns
    -------
    ndarray, shape (spines, frames, classes)
        NaN where `probabilities` is NaN.
    """
    class_count = probabilities.shape[2]
    likelihoods = np.where(
        np.isnan(probabilities),
        1,
        (1 - parameters.outlier_fraction) * probabilities + parameters.outlier_fraction / class_count,
    )
    likelihoods **= parameters.frame_weight if not is_new_session.any() else 1.0
    change_probabilities = np.where(
        is_new_session, parameters.session_change_probability, parameters.change_probability
    )
    forward, backward = np.ones_like(likelihoods), np.ones_like(likelihoods)

    def propagate_belief(belief: Array, change_probability: float) -> Array:
        return np.asarray(
            (1 - change_probability) * belief / belief.sum(1, keepdims=True) + change_probability / class_count
        )

    for step, change_probability in enumerate(change_probabilities):
        forward[:, step + 1] = propagate_belief(forward[:, step] * likelihoods[:, step], change_probability)
        backward[:, -step - 2] = propagate_belief(
            backward[:, -step - 1] * likelihoods[:, -step - 1], change_probabilities[-step - 1]
        )
    posterior = forward * likelihoods * backward
    return np.where(np.isnan(probabilities), np.nan, posterior / posterior.sum(2, keepdims=True))


def smooth_lengths(lengths: Array, sessions: Array) -> Array:
    """Return the running median of one spine's lengths within each imaging session that has at least three.

    Parameters
    ----------
    lengths : ndarray, shape (frames,)
        NaN values are skipped and preserved.
    sessions : ndarray of int, shape (frames,)
        The session index of each frame.
    """
    smoothed = lengths.copy()
    for session in np.flatnonzero(np.bincount(sessions, np.isfinite(lengths)) > 2):
        is_included = np.isfinite(lengths) & (sessions == session)
        smoothed[is_included] = ndimage.median_filter(
            lengths[is_included], PARAMETERS.median_frame_count, mode="mirror"
        )
    return smoothed
