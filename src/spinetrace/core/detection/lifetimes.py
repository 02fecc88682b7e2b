"""A hidden Markov model of the sessions in which each site holds a spine.

A site's state is not yet formed, present or lost. While it is present, its head logit is normally distributed around
a site-specific level plus a session-specific offset. One missed detection of a faint spine, or of any spine in a
low-quality session, is therefore weak evidence of a loss.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from spinetrace.core.detection.head_detection import MIN_HEAD_LOGIT
from spinetrace.core.numerics.compiled import Array

_UNFORMED, _PRESENT, _LOST = range(3)
_LOGIT_LEVELS = np.arange(-2.0, 6.1, 0.5)  # the discretised mean head logit of a spine
_EM_ITERATION_COUNT = 12


@dataclass(frozen=True)
class Parameters:
    """The priors and decision thresholds of the lifetime model."""

    level_mean: float = 1.5  # logit: of the prior on a spine's level
    level_sigma: float = 1.5  # logit
    logit_sigma: float = 0.9  # logit: the prior σ of one spine's peaks around its level
    false_peak_probability: float = 0.3  # at a site without a spine
    false_peak_scale: float = 1.0  # logit: the mean excess of a false peak over MIN_HEAD_LOGIT
    occlusion_probability: float = 0.01  # that a present spine yields no more than a false peak
    crowded_occlusion_probability: float = 0.08  # added next to another head
    max_fit_crowding: float = 0.2  # a more crowded site is excluded from the fit of its session's quality
    regrowth_fraction: float = 0.2  # of the gain rate, at a site where a spine was lost
    low_quality_offset: float = -0.6  # logit: a session with a lower offset is of low quality
    max_low_quality_error: float = 0.07  # the largest error probability at which such a session yields a state
    max_absent_probability: float = 0.4  # the largest presence probability that is classified as absent
    initial_rate: float = 0.1  # the initial value and prior mean of the gain and loss rates
    rate_prior_weight: float = 4.0  # spines: the weight of that prior
    pooled_rate_weight: float = 40.0  # spines: the weight of the pooled rate in the rate of one interval
    session_prior_weight: float = 3.0  # spines: the weight of the prior on each session's offset and σ


PARAMETERS = Parameters()


class LifetimePosterior(NamedTuple):
    """The posterior marginals of the lifetime model.

    Attributes
    ----------
    presence_probabilities : ndarray, shape (sites, sessions)
    gain_probabilities, loss_probabilities : ndarray, shape (sites, sessions - 1)
        For each interval between consecutive sessions.
    level_probabilities : ndarray, shape (sites, levels, sessions)
        The joint probability of being present and having each logit level.
    """

    presence_probabilities: Array
    gain_probabilities: Array
    loss_probabilities: Array
    level_probabilities: Array


@dataclass(frozen=True)
class LifetimeModel:
    """The transition rates of each interval and the detection quality of each session.

    Attributes
    ----------
    gain_rates, loss_rates : ndarray, shape (sessions - 1,)
        The events per present spine in each interval.
    logit_offsets, logit_sigmas : ndarray, shape (sessions,)
        The mean and σ of the head logits relative to the levels of their spines.
    """

    gain_rates: Array
    loss_rates: Array
    logit_offsets: Array
    logit_sigmas: Array

    @classmethod
    def from_detections(
        cls, head_logits: Array, crowding: Array, exposures: Array, loss_rates: Array | None = None
    ) -> LifetimeModel:
        """Fit the model by expectation-maximisation (Baum-Welch).

        Parameters
        ----------
        head_logits : ndarray, shape (sites, sessions)
            NaN where a site is out of view.
        crowding : ndarray, shape (sites, sessions)
            From 0 to 1: how far a neighbouring head may occlude the site.
        exposures : ndarray, shape (sessions - 1,)
            The relative turnover that is expected in each interval.
        loss_rates : ndarray, shape (sessions - 1,), optional
            Fixed loss rates. By default they are estimated.
        """
        session_count = head_logits.shape[1]
        initial_rates = PARAMETERS.initial_rate * exposures
        model = cls(
            gain_rates=initial_rates,
            loss_rates=initial_rates if loss_rates is None else loss_rates,
            logit_offsets=np.zeros(session_count),
            logit_sigmas=np.full(session_count, PARAMETERS.logit_sigma),
        )
        is_observed = np.isfinite(head_logits)
        for _ in range(_EM_ITERATION_COUNT):
            posterior = model.infer_posterior(head_logits, crowding)
            at_risk_counts = posterior.presence_probabilities[:, :-1].sum(0)
            gain_counts = posterior.gain_probabilities.sum(0)
            model = replace(model, gain_rates=_estimate_rates(gain_counts, at_risk_counts, exposures))
            if loss_rates is None:
                loss_counts = posterior.loss_probabilities.sum(0)
                model = replace(model, loss_rates=_estimate_rates(loss_counts, at_risk_counts, exposures))
            weights = posterior.level_probabilities * (is_observed & (crowding < PARAMETERS.max_fit_crowding))[:, None]
            total_weights = weights.sum((0, 1)) + PARAMETERS.session_prior_weight
            residuals = np.nan_to_num(head_logits)[:, None] - _LOGIT_LEVELS[:, None]
            offsets = (weights * residuals).sum((0, 1)) / total_weights
            prior_squares = PARAMETERS.session_prior_weight * PARAMETERS.logit_sigma**2
            squares = (weights * (residuals - offsets) ** 2).sum((0, 1)) + prior_squares
            sigmas = np.sqrt(squares / total_weights)
            model = replace(model, logit_offsets=offsets - np.median(offsets), logit_sigmas=sigmas)
        return model

    def infer_posterior(
        self, head_logits: Array, crowding: Array, known_presence: Array | None = None
    ) -> LifetimePosterior:
        """Compute the posterior marginals with the forward-backward algorithm.

        Parameters
        ----------
        head_logits : ndarray, shape (sites, sessions)
            NaN where a site is out of view.
        crowding : ndarray, shape (sites, sessions)
            From 0 to 1: how far a neighbouring head may occlude the site.
        known_presence : ndarray, shape (sites, sessions), optional
            1 where a spine is known to be present, 0 where it is known to be absent, and otherwise NaN.
        """
        present, absent = self._compute_likelihoods(head_logits, crowding)
        if known_presence is not None:
            present = present * (known_presence != 0)[:, None]
            absent = absent * (known_presence != 1)[:, None]
        emissions = np.stack(np.broadcast_arrays(absent, present, absent), axis=-1)  # (sites, levels, sessions, states)
        transitions = [
            np.array([[1, gain, 0], [0, 1 - loss, loss], [0, PARAMETERS.regrowth_fraction * gain, 1]])
            for gain, loss in zip(self.gain_rates, self.loss_rates, strict=True)
        ]
        level_prior = np.exp(-0.5 * ((_LOGIT_LEVELS - PARAMETERS.level_mean) / PARAMETERS.level_sigma) ** 2)

        forward = np.empty_like(emissions)
        forward[:, :, 0] = emissions[:, :, 0] * level_prior[:, None] * [1, 1, 0]
        for session, transition in enumerate(transitions):
            predicted = forward[:, :, session] @ transition
            forward[:, :, session + 1] = _normalize_per_site(predicted * emissions[:, :, session + 1])

        backward = np.empty_like(emissions)
        backward[:, :, -1] = [0, 1, 1]  # every site holds a spine in some session
        state_pairs = np.empty((len(head_logits), len(transitions), 3, 3))
        for session, transition in reversed(list(enumerate(transitions))):
            message = backward[:, :, session + 1] * emissions[:, :, session + 1]
            backward[:, :, session] = _normalize_per_site(message @ transition.T)
            pair_weights = np.einsum("sla,slb->sab", forward[:, :, session], message) * transition
            state_pairs[:, session] = _normalize_per_site(pair_weights)

        joint = forward * backward
        levels = joint[..., _PRESENT] / joint.sum((1, 3))[:, None]
        gains = state_pairs[..., _UNFORMED, _PRESENT] + state_pairs[..., _LOST, _PRESENT]
        return LifetimePosterior(levels.sum(1), gains, state_pairs[..., _PRESENT, _LOST], levels)

    @property
    def is_low_quality(self) -> Array:
        """Whether the head logits of each session are unusually low, as bool of shape (sessions,)."""
        return np.asarray(self.logit_offsets < PARAMETERS.low_quality_offset)

    def is_present(self, presence_probabilities: Array) -> Array:
        """Return where a spine is classified as present. A low-quality session requires a higher probability.

        Parameters
        ----------
        presence_probabilities : ndarray, shape (..., sessions)
            The result has the same shape.
        """
        thresholds = np.where(self.is_low_quality, 1 - PARAMETERS.max_low_quality_error, 0.5)
        return np.asarray(presence_probabilities > thresholds)

    def is_absent(self, presence_probabilities: Array) -> Array:
        """Return where a spine is classified as absent. A gap of one low-quality session is not an absence.

        Parameters
        ----------
        presence_probabilities : ndarray, shape (sites, sessions)
            The result has the same shape.
        """
        is_probable = np.pad(presence_probabilities > 0.5, ((0, 0), (1, 1)))
        is_dropout = is_probable[:, :-2] & is_probable[:, 2:] & self.is_low_quality
        thresholds = np.where(self.is_low_quality, PARAMETERS.max_low_quality_error, PARAMETERS.max_absent_probability)
        return np.asarray((presence_probabilities < thresholds) & ~is_dropout)

    def find_reappearances(self, presence_probabilities: Array) -> Array:
        """Return a mask of the sessions in which a site holds a spine again, directly after a loss.

        Parameters
        ----------
        presence_probabilities : ndarray, shape (sites, sessions)
            The result has the same shape.
        """
        is_probable = presence_probabilities > 0.5
        is_lost = np.logical_or.accumulate(is_probable, axis=1) & self.is_absent(presence_probabilities)
        return np.asarray(np.pad(is_lost[:, :-1], ((0, 0), (1, 0))) & is_probable)

    def _compute_likelihoods(self, head_logits: Array, crowding: Array) -> tuple[Array, Array]:
        """Return the likelihoods of presence, (sites, levels, sessions), and of absence, (sites, 1, sessions)."""
        logits = head_logits[:, None]
        is_detected = logits > MIN_HEAD_LOGIT
        z_scores = (logits - _LOGIT_LEVELS[:, None] - self.logit_offsets) / self.logit_sigmas
        density = np.exp(-0.5 * z_scores**2) / self.logit_sigmas / np.sqrt(2 * np.pi)
        visible = np.where(is_detected, density, ndtr(z_scores))  # censored at MIN_HEAD_LOGIT

        probability = PARAMETERS.false_peak_probability
        scale = PARAMETERS.false_peak_scale
        absent = np.where(is_detected, probability / scale * np.exp((MIN_HEAD_LOGIT - logits) / scale), 1 - probability)

        occlusion = PARAMETERS.occlusion_probability + crowding * PARAMETERS.crowded_occlusion_probability
        present = (1 - occlusion[:, None]) * visible + occlusion[:, None] * absent
        is_observed = np.isfinite(logits)  # as an exponent, it sets the likelihood of unobserved sites to 1
        return np.nan_to_num(present, nan=1) ** is_observed, absent**is_observed


def _estimate_rates(event_counts: Array, at_risk_counts: Array, exposures: Array) -> Array:
    """Return the event rate of each interval, shrunk towards the rate pooled over all intervals."""
    total_events = event_counts.sum() + PARAMETERS.rate_prior_weight * PARAMETERS.initial_rate
    pooled_rate = total_events / (at_risk_counts @ exposures + PARAMETERS.rate_prior_weight)
    weight = PARAMETERS.pooled_rate_weight
    return np.asarray((event_counts + weight * pooled_rate * exposures) / (at_risk_counts + weight))


def _normalize_per_site(values: Array) -> Array:
    return np.asarray(values / values.sum((1, 2), keepdims=True))
