"""The presence of an object, as a two-state hidden Markov model that is separate from its shape."""

import math
from dataclasses import dataclass

_MAX_LOG_LIKELIHOOD_RATIO = 30.0  # bounds the evidence of one frame
DEFAULT_LOSS_PROBABILITY = 0.01
"""Per frame, unless the user gives a rate."""


@dataclass(frozen=True)
class PresenceChain:
    """The transition probabilities between present and absent, for one step.

    Attributes
    ----------
    loss_probability : float
        That a present object becomes absent.
    return_probability : float
        That an absent object becomes present.
    """

    loss_probability: float
    return_probability: float

    def scale_to_interval(self, frame_count: float) -> PresenceChain:
        """Return the chain whose probabilities are those of at least one transition in `frame_count` steps."""
        return PresenceChain(
            1 - (1 - self.loss_probability) ** frame_count, 1 - (1 - self.return_probability) ** frame_count
        )

    def predict_probability(self, probability: float) -> float:
        """Return the probability of presence one step after a frame in which it was `probability`."""
        return probability * (1 - self.loss_probability) + (1 - probability) * self.return_probability

    def update_probability(self, probability: float, log_likelihood_ratio: float) -> float:
        """Apply one step of the forward algorithm.

        Parameters
        ----------
        probability : float
            The filtered probability of presence in the previous frame.
        log_likelihood_ratio : float
            Of this frame's data, for present over absent.

        Returns
        -------
        float
            The filtered probability in this frame.
        """
        predicted = self.predict_probability(probability)
        clipped_ratio = min(max(log_likelihood_ratio, -_MAX_LOG_LIKELIHOOD_RATIO), _MAX_LOG_LIKELIHOOD_RATIO)
        present_weight = predicted * math.exp(clipped_ratio)
        return float(present_weight / (present_weight + 1 - predicted))

    def smooth_probability(self, filtered: float, next_smoothed: float) -> float:
        """Apply one step of backward smoothing.

        Parameters
        ----------
        filtered : float
            The probability of presence in this frame, given the data up to it.
        next_smoothed : float
            The probability in the next frame, given all the data.

        Returns
        -------
        float
            The probability in this frame, given all the data.
        """
        predicted = self.predict_probability(filtered)
        survival_weight = (1 - self.loss_probability) * next_smoothed / predicted
        loss_weight = self.loss_probability * (1 - next_smoothed) / (1 - predicted)
        return filtered * (survival_weight + loss_weight)
