"""The entry points of training, for every object kind."""

from collections.abc import Sequence

import numpy as np
from skimage.transform import resize

from spinetrace.core.errors import InputError
from spinetrace.core.models.spine.shape_grid import GRID_SHAPE
from spinetrace.core.numerics.distance import compute_signed_distance
from spinetrace.core.numerics.threads import limit_native_threads
from spinetrace.core.priors.learning import TrainingResult
from spinetrace.core.priors.masks import MAX_MASK_COUNT, TrainingMask
from spinetrace.core.priors.shapes import ShapePrior
from spinetrace.core.settings import TrainingSettings
from spinetrace.core.training.alignment import Pose
from spinetrace.core.training.objects import train_objects
from spinetrace.core.training.spines import AlignedMask, align_spines, train_spines


@limit_native_threads
def align_masks(masks: Sequence[TrainingMask], builtin: ShapePrior) -> list[AlignedMask]:
    """Prepare masks for the user to check, and for `train_prior`.

    Parameters
    ----------
    masks : sequence of TrainingMask
        All of one object kind.
    builtin : ShapePrior
        The built-in spine prior.

    Returns
    -------
    list of AlignedMask
        Spines are rotated head up. Other objects are unchanged, since training aligns them to each other.

    Raises
    ------
    InputError
        If there are more than `MAX_MASK_COUNT` masks, or a spine's length is implausible.
    """
    if len(masks) > MAX_MASK_COUNT:
        raise InputError(f"There are {len(masks)} masks, over the limit of {MAX_MASK_COUNT}. Choose fewer.")
    if masks and masks[0].objects == "spine":
        return align_spines(masks, builtin)
    return [_wrap_unaligned_mask(mask) for mask in masks]


@limit_native_threads
def train_prior(masks: Sequence[AlignedMask], builtin: ShapePrior, settings: TrainingSettings) -> TrainingResult:
    """Train a prior for the object kind that the settings select.

    Parameters
    ----------
    masks : sequence of AlignedMask
        The result of `align_masks`.
    builtin : ShapePrior
        The built-in spine prior.
    settings : TrainingSettings

    Raises
    ------
    InputError
        If the masks are too few, or inconsistent with each other or with `settings`.
    """
    if settings.objects == "spine":
        return train_spines(masks, builtin, settings)
    return train_objects([aligned.mask for aligned in masks], settings)


def _wrap_unaligned_mask(mask: TrainingMask) -> AlignedMask:
    """Return `mask` with the identity pose. Its `distances` serve only as a thumbnail."""
    first_frame = mask.frames[0] > 0
    pixels_per_grid_pixel = 1.15 * max(np.divide(first_frame.shape, GRID_SHAPE))
    padding = np.ceil((np.multiply(GRID_SHAPE, pixels_per_grid_pixel) - first_frame.shape) / 2).astype(int)
    distance = compute_signed_distance(np.pad(first_frame, padding[:, None])) / pixels_per_grid_pixel
    thumbnail = resize(distance, GRID_SHAPE).astype(np.float32)
    distances = np.broadcast_to(thumbnail, (len(mask.frames), *GRID_SHAPE))
    class_name = mask.class_name or "object"
    return AlignedMask(mask, distances, class_name, Pose(np.zeros(2), 0, class_name, 0))
