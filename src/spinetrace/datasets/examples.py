"""Generated sample images of objects other than spines, each with a prior that was trained without it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spinetrace.core.image.position import Position
from spinetrace.core.image.segmentation import Seed
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.distance import compute_signed_distance
from spinetrace.core.priors.shapes import ShapePrior
from spinetrace.core.settings import TrainingSettings
from spinetrace.core.training.objects import train_objects
from spinetrace.datasets import shape_sets
from spinetrace.datasets.shape_sets import LabelSequence
from spinetrace.project.training_mask_extraction import extract_label_masks


@dataclass(frozen=True)
class Example:
    """A sample data set with all that is needed to track it.

    Attributes
    ----------
    name : str
        Name of its layer.
    frames : (frame_count, height, width) float32
    prior : ShapePrior
        Trained on the other sequences of its set.
    seeds : dict of int to Seed
        By object number.
    """

    name: str
    frames: Array
    prior: ShapePrior
    seeds: dict[int, Seed]


def build_synthetic_example() -> Example:
    """Build a sequence that ends in a ring, whose right side is occluded in the last frame."""
    return _build_example("Synthetic shapes", shape_sets.generate_synthetic_set(), 23, np.s_[3, :, 42:], 1.0)


def build_hand_example() -> Example:
    """Build an opening hand, in which the fingers that distinguish it from a V sign are occluded."""
    return _build_example("Hand gestures", shape_sets.generate_hand_set(), 50, shape_sets.FINGER_OCCLUSION, 0.3)


def build_handwriting_example() -> Example:
    """Build the word "on", with the junction of its letters occluded."""
    return _build_example("Handwriting", shape_sets.generate_handwriting_set()[:10], 3, np.s_[:, :, 34:46], 0.4)


def train_prior(sequences: Sequence[LabelSequence], **settings: object) -> ShapePrior:
    """Train a shape prior on generated sequences.

    Parameters
    ----------
    sequences : sequence of LabelSequence
        If the first has several objects, the prior is for a group.
    **settings
        Fields of `TrainingSettings`.
    """
    objects = "group" if sequences[0].labels.max() > 1 else "generic"
    masks = [
        mask.with_class(sequence.class_name)
        for sequence in sequences
        for mask in extract_label_masks(sequence.labels, "figure", None, objects)
    ]
    return train_objects(masks, TrainingSettings.from_mapping({"objects": objects, **settings})).prior


def compute_seeds(sequence: LabelSequence) -> dict[int, Seed]:
    """Compute a seed for each object: the pixel of its interior that is nearest to its centroid.

    Parameters
    ----------
    sequence : LabelSequence
        Only its first frame is used.

    Returns
    -------
    dict of int to Seed
        By object number.
    """
    seeds = {}
    for number, centroid in enumerate(sequence.centroids, 1):
        distance = compute_signed_distance(sequence.labels[0] == number)
        interior = np.argwhere(distance <= 0.5 * distance.min())
        y, x = interior[((interior - centroid) ** 2).sum(1).argmin()]
        seeds[number] = Seed(0, Position.from_yx(float(y), float(x)))
    return seeds


def _build_example(
    name: str, sequences: list[LabelSequence], test_index: int, occlusion: object, noise_sigma: float
) -> Example:
    """Render the sequence at `test_index`, and train the prior on the others."""
    sequence = sequences.pop(test_index)
    frames = shape_sets.render_with_noise(sequence.erase_region(occlusion), noise_sigma, np.random.default_rng(0))
    return Example(f"{name} (generated)", frames, train_prior(sequences), compute_seeds(sequence))
