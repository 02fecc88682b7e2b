"""Gives each pixel's logit for the spine at the centre of a window."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spinetrace.core.networks.outline_inputs import apply_symmetry, build_window, invert_symmetry
from spinetrace.core.networks.runtime import Network
from spinetrace.core.numerics.batching import batched_nogil, gather
from spinetrace.core.numerics.compiled import Array


class Prediction(NamedTuple):
    """The outline network's output for one window, averaged over its symmetries.

    Attributes
    ----------
    logits : (side, side) float32 ndarray
        That each pixel belongs to the spine, given that there is one. 0 where data are missing.
    presence_logit : float
        That a spine's head is at the centre.
    class_probabilities : (4,) ndarray
        In the order of `CLASS_NAMES`.
    """

    logits: Array
    presence_logit: float
    class_probabilities: Array


class Adaptation(NamedTuple):
    """A readout that was fitted to a user's masks, with its accuracy on them.

    Attributes
    ----------
    readout : (feature_count + 1,) ndarray
        The weights, then the bias.
    spine_count : int
        The number of distinct spines among the masks.
    dice_before : float
        The mean Dice coefficient of the built-in readout.
    dice_after : float or None
        The cross-validated Dice coefficient of the fit. None for one spine.
    """

    readout: Array
    spine_count: int
    dice_before: float
    dice_after: float | None


@dataclass(frozen=True, eq=False)
class Segmenter:
    """The outline network, with the linear readout that turns its features into logits.

    Attributes
    ----------
    network : Network
    adaptation : Adaptation or None
        None selects the built-in readout.
    """

    network: Network
    adaptation: Adaptation | None = None

    @property
    def readout(self) -> Array:
        """The (feature_count + 1,) weights and bias in use."""
        return self.adaptation.readout if self.adaptation else self.network.constants["readouts"][0]

    async def predict(self, planes: Array, symmetries: Sequence[int] = (0,)) -> Prediction:
        """Segment one window.

        Parameters
        ----------
        planes : (3, side, side) ndarray
            Intensity at any gain and offset, validity (0 or 1), and the neighbouring heads.
        symmetries : sequence of int
            Indices for `apply_symmetry`. The network runs once for each.
        """

        async def predict_symmetry(index: int) -> tuple[Array, Array]:
            mask_logits, window_logits = await _run_network(apply_symmetry(planes, index), segmenter=self)
            return invert_symmetry(mask_logits, index), window_logits

        outputs = await gather(map(predict_symmetry, symmetries))
        logits, window_logits = (sum(arrays[1:], arrays[0]) / len(arrays) for arrays in zip(*outputs, strict=True))
        presence_logit, *class_logits = window_logits.tolist()
        class_odds = np.exp(np.subtract(class_logits, max(class_logits)))
        return Prediction(np.multiply(logits, planes[1], order="C"), presence_logit, class_odds / class_odds.sum())

    def summarize(self) -> str:
        """Describe the adaptation for the user, or return an empty string if there is none."""
        if self.adaptation is None:
            return ""
        _, spine_count, before, after = self.adaptation
        if after is not None and after <= before:
            return (
                f"The built-in outline network is kept: its Dice with your {spine_count} spines is {before:.2f}, "
                f"and adapting it gives a cross-validated Dice of {after:.2f}."
            )
        score = "" if after is None else f" Cross-validated Dice: {after:.2f} (built-in network: {before:.2f})."
        return f"The outline network is adapted to {spine_count} spine(s) and their images.{score}"


@batched_nogil
def _run_network(planes: Array, *, segmenter: Segmenter) -> tuple[Array, Array]:
    """Return the logits of each pixel, and those of presence and of the classes."""
    readout = segmenter.readout.astype(np.float32)
    features, window_logits = segmenter.network.run(build_window(planes))
    mask_logits = readout[:-1] @ features.reshape(*features.shape[:2], -1) + readout[-1]
    return mask_logits.reshape(planes[:, 0].shape), window_logits
