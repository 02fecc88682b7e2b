"""Trains a prior from masks of spines."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from spinetrace.core.errors import InputError
from spinetrace.core.image.grid import GRID_PITCH_UM, MICRON
from spinetrace.core.models.spine.shape_grid import GRID_ORIGIN, compute_aligned_distance
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.priors.learning import TrainingExample, TrainingResult, cross_validate_dice, learn_prior
from spinetrace.core.priors.masks import TrainingMask, deform_randomly
from spinetrace.core.priors.shapes import ShapePrior
from spinetrace.core.settings import TrainingSettings
from spinetrace.core.training.alignment import Aligner, Pose, select_best_pose
from spinetrace.core.training.appearance import adapt_segmenter

UNBLENDED_MASK_COUNT = 30
"""By default, fewer masks than this are blended with the built-in prior."""
MIN_UNBLENDED_MASK_COUNT = 5
"""The minimum for training without the built-in prior."""
_MIN_LENGTH_UM = 0.25
_MAX_LENGTH_UM = 6.0


class Parameters(NamedTuple):
    """The constants of blending, augmentation and alignment."""

    max_blend: float = 0.8  # the built-in prior's weight, as the number of masks tends to 0
    max_shape_count: int = 3000  # in the principal component analysis; longer sequences are truncated
    frame_deformation: float = 0.1  # grid pixels: σ of an outline's displacement in one frame, for a single mask
    deformation_smoothing: float = 0.35 * MICRON  # σ of the Gaussian that smooths that displacement
    min_resultant_length: float = 0.7  # of the masks' mean direction, for them to count as saved in one orientation


PARAMETERS = Parameters()


@dataclass(frozen=True, eq=False)
class AlignedMask:
    """A training mask with its alignment to the shape grid.

    Attributes
    ----------
    mask : TrainingMask
    distances : (frame_count, height, width) ndarray
        The signed distance functions on the shape grid, head up.
    class_name : str
        The mask's own class, or else the estimated one.
    pose : Pose
        Of the first frame.
    """

    mask: TrainingMask
    distances: Array
    class_name: str
    pose: Pose


TrainingSet = tuple[tuple[AlignedMask, bool], ...]
"""Each mask, with whether it is included in training."""


def align_spines(masks: Sequence[TrainingMask], builtin: ShapePrior) -> list[AlignedMask]:
    """Rotate each mask head up, and classify those that have no class.

    Parameters
    ----------
    masks : sequence of TrainingMask
        With pixel sizes.
    builtin : ShapePrior
        Supplies the templates and their classes.

    Raises
    ------
    InputError
        If a mask is shorter than 0.25 µm or longer than 6 µm.
    """
    for mask in masks:
        length_um = max(mask.frames[0].shape) * _compute_zoom(mask) * GRID_PITCH_UM
        if not _MIN_LENGTH_UM <= length_um <= _MAX_LENGTH_UM:
            raise InputError(
                f"At {mask.pixel_size:g} µm per pixel, {mask.name} is {length_um:.2g} µm long, but no spine is outside "
                f"{_MIN_LENGTH_UM} to {_MAX_LENGTH_UM:g} µm. "
                "Check the pixel size, and that each spine has its own label."
            )
    if not masks:
        return []
    aligner = Aligner(builtin)
    poses_by_mask = [aligner.score_poses(mask.frames[0], _compute_zoom(mask)) for mask in masks]
    # A stubby spine's orientation is ambiguous. If the masks were saved in one orientation, that resolves it.
    mean_direction = np.mean([np.exp(1j * select_best_pose(poses).angle) for poses in poses_by_mask])
    is_oriented = len(masks) >= MIN_UNBLENDED_MASK_COUNT and abs(mean_direction) > PARAMETERS.min_resultant_length
    expected_angle = float(np.angle(mean_direction)) if is_oriented else None
    return [
        _align_sequence(aligner, mask, select_best_pose(poses, expected_angle))
        for mask, poses in zip(masks, poses_by_mask, strict=True)
    ]


def flip_alignment(aligned: AlignedMask, builtin: ShapePrior) -> AlignedMask:
    """Align a mask again, with its head at the opposite end.

    Parameters
    ----------
    aligned : AlignedMask
        Of a spine.
    builtin : ShapePrior
        Supplies the templates.
    """
    aligner = Aligner(builtin)
    poses = aligner.score_poses(aligned.mask.frames[0], _compute_zoom(aligned.mask))
    return _align_sequence(aligner, aligned.mask, select_best_pose(poses, aligned.pose.angle + np.pi))


def train_spines(masks: Sequence[AlignedMask], builtin: ShapePrior, settings: TrainingSettings) -> TrainingResult:
    """Learn a shape prior, and adapt the outline network to the masks that have images.

    Parameters
    ----------
    masks : sequence of AlignedMask
    builtin : ShapePrior
        Supplies the networks, and the shapes that are blended in.
    settings : TrainingSettings
        If `blend` is None, the built-in prior's weight falls linearly to 0 at `UNBLENDED_MASK_COUNT` masks.

    Raises
    ------
    InputError
        If there are too few masks.
    """
    blend = settings.blend
    if blend is None:
        blend = PARAMETERS.max_blend * max(1 - len(masks) / UNBLENDED_MASK_COUNT, 0)
    if len(masks) < (1 if blend else MIN_UNBLENDED_MASK_COUNT):
        raise InputError(
            f"Training needs one mask, or {MIN_UNBLENDED_MASK_COUNT} if it is not blended. There are {len(masks)}."
        )
    rng = np.random.default_rng(0)
    max_pair_count = max(PARAMETERS.max_shape_count // (2 * len(masks)), 1)
    examples = []
    for source, aligned in enumerate(masks):
        example = _build_example(aligned, source, max_pair_count, rng)
        examples.append(example)
        if settings.augment:
            examples.append(replace(example, distances=example.distances[:, :, ::-1]))  # the mirror image
    user_example_count = len(examples)
    if blend:
        examples = _blend_examples(examples, builtin, blend)

    assert builtin.segmenter
    segmenter, comparisons = adapt_segmenter(builtin.segmenter, (aligned.mask for aligned in masks))
    prior = learn_prior(examples, GRID_ORIGIN, settings.distance)
    prior = replace(prior, detector=builtin.detector, segmenter=segmenter)
    class_names, mask_counts = np.unique([aligned.class_name for aligned in masks], return_counts=True)
    class_counts = dict(zip(class_names.tolist(), mask_counts.tolist(), strict=True))
    dice = cross_validate_dice(prior, examples, user_example_count)
    shape_only_count = sum(aligned.mask.windows is None for aligned in masks)
    return TrainingResult(prior, class_counts, blend, dice, comparisons, shape_only_count)


def _compute_zoom(mask: TrainingMask) -> float:
    """Return the grid pixels per mask pixel."""
    assert mask.pixel_size is not None
    return mask.pixel_size / GRID_PITCH_UM


def _align_sequence(aligner: Aligner, mask: TrainingMask, first_pose: Pose) -> AlignedMask:
    """Align every frame of `mask`, each at an angle near that of the previous frame."""
    zoom = _compute_zoom(mask)
    pose = first_pose
    distances = []
    for index, frame in enumerate(mask.frames):
        if index:
            pose = select_best_pose(aligner.score_poses(frame, zoom), pose.angle)
        # Growth belongs to the pose. In the shapes, it would be predicted for every similar spine.
        scale = np.sqrt(frame.sum() / mask.frames[0].sum())
        distances.append(compute_aligned_distance(frame, zoom, pose.head, pose.angle, scale))
    return AlignedMask(mask, np.stack(distances), mask.class_name or first_pose.class_name, first_pose)


def _build_example(aligned: AlignedMask, source: int, max_pair_count: int, rng: np.random.Generator) -> TrainingExample:
    """Truncate a sequence. A single mask becomes the sequence (mask, deformed copy, mask)."""
    distances = aligned.distances[: max_pair_count + 1]
    if len(distances) == 1:
        deformed = deform_randomly(distances, PARAMETERS.frame_deformation, PARAMETERS.deformation_smoothing, rng)
        distances = np.vstack([distances, deformed, distances])
    return TrainingExample(distances, aligned.class_name, source)


def _blend_examples(examples: list[TrainingExample], builtin: ShapePrior, blend: float) -> list[TrainingExample]:
    """Repeat `examples` and append built-in ones, so that the latter are about the fraction `blend` of the result."""
    target_count = len(builtin.representatives) * (1 - blend) / blend
    repeated = examples * max(round(target_count / len(examples)), 1)
    builtin_count = min(round(len(repeated) * blend / (1 - blend)), len(builtin.representatives))
    pairs = builtin.representatives[: max(builtin_count, MIN_UNBLENDED_MASK_COUNT)]
    return repeated + [_build_builtin_example(builtin, pair) for pair in pairs]


def _build_builtin_example(builtin: ShapePrior, pair: int) -> TrainingExample:
    """Return one built-in pair, forwards and then backwards. Its source is negative, unlike the user's."""
    shapes = np.stack([builtin.before[pair], builtin.after[pair], builtin.before[pair]])
    distances = np.stack([builtin.space.compute_distance(shape) for shape in shapes])
    return TrainingExample(distances, builtin.class_names[builtin.classes[pair]], -1 - pair)
