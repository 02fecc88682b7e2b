"""The built-in prior, learned from generated spines."""

from dataclasses import replace

import numpy as np

from spinetrace.core.image.grid import GRID_PITCH_UM
from spinetrace.core.models.spine.shape_grid import GRID_ORIGIN, compute_aligned_distance
from spinetrace.core.numerics.distance import compute_signed_distance, find_deepest_point
from spinetrace.core.priors.learning import TrainingExample, learn_prior
from spinetrace.core.priors.shapes import ShapePrior
from spinetrace.datasets.spine_shapes import SpineShape

_PIXEL_SIZE_UM = 0.03
_CORNER_UM = np.array([-1.2, -1.5])  # of the rendered masks, in the coordinates of `SpineShape`
_EXAMPLE_COUNT = 700


def learn_builtin_prior() -> ShapePrior:
    """Learn the shape prior that is shipped with the package. The result is deterministic."""
    return learn_prior(_generate_examples(_EXAMPLE_COUNT), GRID_ORIGIN)


def _sample_shape(rng: np.random.Generator) -> SpineShape:
    """Sample a shape with more variance in contour, size and length than the simulator's, as real spines have."""
    shape = SpineShape.from_rng(rng, "filopodium" if rng.random() < 0.05 else None)
    if shape.class_name == "thin" and rng.random() < 0.35:
        shape = replace(shape, neck_length=rng.uniform(2.1, 4.3))
    return replace(shape, coefficients=1.3 * shape.coefficients).scale_volume(np.exp(rng.normal(0, 0.3)))


def _generate_examples(count: int) -> list[TrainingExample]:
    """Generate sequences of shapes A, B, A, so that the learned transitions are symmetric in time."""
    rng = np.random.default_rng(0)
    examples = []
    for source in range(count):
        first_shape = _sample_shape(rng)
        shapes = first_shape, first_shape.perturb_shape(rng)
        row_count = round((first_shape.length + 0.6 - _CORNER_UM[0]) / _PIXEL_SIZE_UM)
        axial_um, lateral_um = _CORNER_UM[:, None, None] + _PIXEL_SIZE_UM * np.indices((row_count, 101))
        masks = [shape.contains_points(axial_um, lateral_um) for shape in shapes]
        head_px = find_deepest_point(compute_signed_distance(masks[0] & (axial_um < first_shape.head_radius)))
        base_offset_um = np.array([first_shape.length, 0]) - (_CORNER_UM + _PIXEL_SIZE_UM * head_px)
        angle = float(np.arctan2(base_offset_um[1], base_offset_um[0]))
        distances = np.stack(
            [compute_aligned_distance(mask, _PIXEL_SIZE_UM / GRID_PITCH_UM, head_px, angle) for mask in masks]
        )
        class_name = "thin" if first_shape.class_name == "filopodium" else first_shape.class_name
        examples.append(TrainingExample(distances[[0, 1, 0]], class_name, source))
    return examples
