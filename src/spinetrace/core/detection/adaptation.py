"""Fine-tunes the last layer of the detector to one laboratory's annotations."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from spinetrace.core.networks.runtime import Network
from spinetrace.core.numerics.compiled import Array


@dataclass(frozen=True)
class Parameters:
    """The parameters of the logistic regression that fine-tunes the detector."""

    score_slope: float = 1.5  # logit that a site is annotated, per unit of its score
    threshold_logit: float = -0.7  # that logit at a score of 0: F1 peaks slightly below a probability of 0.5
    weight_precision: float = 8.0  # of the zero-mean Gaussian prior on the change of each weight
    bias_precision: float = 2.0  # the same for the change of the bias


PARAMETERS = Parameters()


class FineTuningExamples(NamedTuple):
    """The labelled sites of one annotated image. They contain no pixel data.

    Attributes
    ----------
    features : ndarray, shape (sites, features)
        The inputs of the network's last layer, followed by the context features.
    site_scores : ndarray, shape (sites,)
        The scores before any fine-tuning, as logits.
    is_spine : ndarray of bool, shape (sites,)
        Whether the user annotated the site as a spine.
    """

    features: Array
    site_scores: Array
    is_spine: Array


@dataclass(frozen=True, eq=False)
class Detector:
    """The detection network and the examples that fine-tune its last layer.

    Attributes
    ----------
    network : Network
        The trained U-Net.
    examples_by_image : mapping of str to FineTuningExamples
        Keyed by a digest of the image, so that training on an image again replaces its earlier examples.
    """

    network: Network
    examples_by_image: Mapping[str, FineTuningExamples] = field(default_factory=dict)

    def add_examples(self, examples_by_image: Mapping[str, FineTuningExamples]) -> Detector:
        """Return a new detector that is also fine-tuned on `examples_by_image`.

        Parameters
        ----------
        examples_by_image : mapping of str to FineTuningExamples
            Keyed by image digest. An existing entry with the same key is replaced.
        """
        return Detector(self.network, {**self.examples_by_image, **examples_by_image})

    def adapt_scores(self, site_scores: Array, features: Array) -> Array:
        """Apply the fine-tuned linear correction to the scores of sites.

        Parameters
        ----------
        site_scores : ndarray, shape (sites,)
            The scores before fine-tuning, as logits.
        features : ndarray, shape (sites, features)
            The features of the sites.

        Returns
        -------
        ndarray, shape (sites,)
            The corrected scores, or `site_scores` itself if there are no examples.
        """
        if not self.examples_by_image:
            return site_scores
        weights, bias = self._correction
        return np.asarray(site_scores + features @ weights + bias)

    def summarize_adaptation(self) -> str:
        """Return a message with the training errors before and after fine-tuning, or "" if there are no examples."""
        if not self.examples_by_image:
            return ""
        features, site_scores, is_spine = self._examples
        errors_before = np.count_nonzero((site_scores > 0) != is_spine)
        errors_after = np.count_nonzero((self.adapt_scores(site_scores, features) > 0) != is_spine)
        return (
            f"The detector has learned from {is_spine.sum()} spines and {(~is_spine).sum()} other sites, in "
            f"{len(self.examples_by_image)} image(s). Misclassified sites: {errors_before} before, {errors_after} now."
        )

    @cached_property
    def _examples(self) -> FineTuningExamples:
        """The examples of all images, concatenated."""
        return FineTuningExamples(*map(np.concatenate, zip(*self.examples_by_image.values(), strict=True)))

    @cached_property
    def _correction(self) -> tuple[Array, float]:
        """The change of the weights and of the bias: the MAP estimate of a logistic regression with Gaussian prior."""
        features, site_scores, is_spine = self._examples
        mean_features = features.mean(0, dtype=float)
        inputs = np.column_stack([features - mean_features, np.ones(len(features))])
        precisions = np.r_[np.full(features.shape[1], PARAMETERS.weight_precision), PARAMETERS.bias_precision]

        def compute_loss_and_gradient(change: Array) -> tuple[float, Array]:
            logits = PARAMETERS.score_slope * site_scores + PARAMETERS.threshold_logit + inputs @ change
            cross_entropy = np.logaddexp(0, np.where(is_spine, -logits, logits)).sum()
            loss = cross_entropy + 0.5 * precisions @ change**2
            gradient = (expit(logits) - is_spine) @ inputs + precisions * change
            return loss, gradient

        solution = minimize(compute_loss_and_gradient, np.zeros(len(precisions)), jac=True, method="L-BFGS-B")
        change = solution.x / PARAMETERS.score_slope
        return change[:-1], float(change[-1] - mean_features @ change[:-1])
