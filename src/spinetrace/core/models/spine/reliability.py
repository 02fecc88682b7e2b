"""The probability that a segmentation is usable: that its Dice coefficient with an expert's is 0.7 or more."""

import math

import numpy as np
from scipy.special import expit, logit, ndtr

from spinetrace.core.models.spine.evidence import SpineEvidence
from spinetrace.core.networks.runtime import Network
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch

USABLE_DICE = 0.7
_SEED_LOGIT_OFFSET = 2.5  # a seed is more often on a spine than a prompt in training was


def compute_reliability_features(mask: Patch, evidence: SpineEvidence) -> Array:
    """Compute the predictors of the logit of a mask's Dice coefficient, given that there is a spine.

    Parameters
    ----------
    mask : Patch
        float32 coverage from 0 to 1, on the working grid.
    evidence : SpineEvidence
        The network's output for the same spine and frame.

    Returns
    -------
    (4,) ndarray
        The intercept, the logit of the expected Dice coefficient, the log area, and the largest class probability.
    """
    dice_logit = logit(evidence.compute_expected_dice(mask))
    return np.array([1.0, dice_logit, math.log(evidence.area_grid + 1), evidence.class_probabilities.max()])


def estimate_reliability(network: Network, mask: Patch, evidence: SpineEvidence) -> float:
    """Estimate the probability that there is a spine, and that `mask` reaches `USABLE_DICE`.

    The logit of the Dice coefficient is modelled by linear regression with normal errors.

    Parameters
    ----------
    network : Network
        Holds the regression's constants, which `scripts/networks/fit_confidence.py` fits to real spines.
    mask : Patch
        float32 coverage from 0 to 1, on the working grid.
    evidence : SpineEvidence
        The network's output for the same spine and frame.

    Returns
    -------
    float
    """
    predicted_logit = compute_reliability_features(mask, evidence) @ network.constants["dice_weights"]
    usable_probability = ndtr((predicted_logit - logit(USABLE_DICE)) / network.constants["dice_sigma"])
    return float(usable_probability * expit(evidence.presence_logit + _SEED_LOGIT_OFFSET))
