"""Learns a shape prior from aligned signed distance functions.

Frames and augmented copies of one object are near-duplicates, which would shrink a kernel to zero. They therefore
share a "source", and every cross-validation here leaves out a whole source.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize
from scipy.spatial.distance import cdist

from spinetrace.core.levelset.group import AnyShapeSpace, GroupSpace
from spinetrace.core.levelset.space import FIRST_MODE, ShapeSpace
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.matrices import normalise_rows
from spinetrace.core.priors.masks import Comparison
from spinetrace.core.priors.relative_pose import RelativePose, compute_mean_arrangement, compute_moment_pose
from spinetrace.core.priors.shapes import ShapePrior

MAX_MODE_COUNT = 27  # with the pose and the brightness, a state has 32 elements, which fill whole SIMD registers


class Parameters(NamedTuple):
    """The constants of the shape distance, the cross-validation and the coupling of a group."""

    whitening_exponent: float = 1 / 3  # each mode is divided by its variance to this power; 1/2 whitens fully
    max_test_count: int = 400  # shapes that score a kernel size; more add time and change nothing
    max_time_error_ratio: float = 0.9  # separate sets for each time point must reduce the pooled error to this
    min_pose_width: float = 0.03  # of the relative pose kernel, for an element that never varied in training
    partner_position_sigma: float = 3.0  # grid pixels, in the coupled shape kernel
    partner_distance_fraction: float = 0.4  # of a partner's distance, added to that σ
    partner_pose_sigmas: tuple[float, float] = (0.3, 0.25)  # of its angle in radians and its log scale
    band_sigma: float = 1.5  # grid pixels outside the outlines that the `weighted` distance counts
    background_weight: float = 0.003  # of the pixels that are far from every shape


PARAMETERS = Parameters()


@dataclass(frozen=True)
class Partner:
    """A component of a group other than the first, aligned separately about the centre of its grid.

    Attributes
    ----------
    distances : (frame_count, height, width) ndarray
        Its signed distance functions.
    poses : (frame_count, 4) ndarray
        Its y, x, angle and log scale, relative to the first component.
    """

    distances: Array
    poses: Array


@dataclass(frozen=True)
class TrainingExample:
    """One aligned training sequence.

    Attributes
    ----------
    distances : (frame_count, height, width) ndarray
        Signed distance functions. `learn_prior` needs at least two frames.
    class_name : str
    source : int
        Identifies the original object, which augmented copies share.
    partners : sequence of Partner
        The other components of a group.
    """

    distances: Array
    class_name: str
    source: int
    partners: Sequence[Partner] = ()


@dataclass(frozen=True)
class TrainingResult:
    """A trained prior, with the statistics that are reported to the user.

    Attributes
    ----------
    prior : ShapePrior
    class_counts : dict of str to int
        The number of masks of each class.
    blend : float
        The weight of the built-in prior, from 0 to 1.
    overlap : float or None
        The result of `cross_validate_dice`.
    comparisons : sequence of Comparison
        One for each mask that adapted the outline network.
    shape_only_count : int
        The number of spine masks that came with no image.
    """

    prior: ShapePrior
    class_counts: dict[str, int]
    blend: float
    overlap: float | None
    comparisons: Sequence[Comparison] = ()
    shape_only_count: int = 0

    def summary(self) -> str:
        """Describe, for the user, what was learned and how well it cross-validates."""
        sentences = [self._describe_shapes()]
        if self.shape_only_count:
            sentences.append(
                f"{self.shape_only_count} mask(s) have no image, so they teach the shape alone, which changes outlines "
                "little. With their images they would adapt the outline network too."
            )
        if self.prior.segmenter:
            sentences.append(self.prior.segmenter.summarize())
        if self.prior.detector:
            sentences.append(self.prior.detector.summarize_adaptation())
        return " ".join(filter(None, sentences))

    def _describe_shapes(self) -> str:
        """Return the sentences of the summary that concern the shape prior."""
        if not self.class_counts:
            return "The shapes are the built-in ones."
        prior = self.prior
        if prior.pose_statistics is None:
            noun = "spines"
        elif prior.component_count > 1:
            noun = f"groups of {prior.component_count}"
        else:
            noun = "objects"
        classes = ", ".join(f"{mask_count} {name}" for name, mask_count in self.class_counts.items())
        blend = f", blended with the built-in prior ({self.blend:.0%})" if self.blend else ""
        times = f", with a set for each of {prior.time_points} time points" if prior.time_points else ""
        score = f" Cross-validated Dice of the shapes alone: {self.overlap:.2f}." if self.overlap is not None else ""
        return f"Learned from {sum(self.class_counts.values())} {noun} ({classes}){blend}{times}.{score}"


def learn_prior(
    examples: Sequence[TrainingExample],
    origin: tuple[int, int],
    metric: str = "weighted",
    max_mode_count: int = MAX_MODE_COUNT,
) -> ShapePrior:
    """Fit a shape space by principal component analysis, and a kernel density over consecutive shapes in it.

    Parameters
    ----------
    examples : sequence of TrainingExample
        All on the same grid.
    origin : (int, int)
        The grid pixel that a state's position refers to.
    metric : {"weighted", "l2", "overlap"}
        The distance between shapes: `TrainingSettings.distance`.
    max_mode_count : int
        For each component.

    Returns
    -------
    ShapePrior
        Without pose statistics or networks.
    """
    example_of_shape = np.repeat(np.arange(len(examples)), [len(example.distances) for example in examples])
    pair_starts = np.flatnonzero(example_of_shape[:-1] == example_of_shape[1:])
    example_of_pair = example_of_shape[pair_starts]
    sources = np.array([example.source for example in examples])[example_of_pair]

    distances = np.concatenate([example.distances for example in examples])
    space: AnyShapeSpace
    space, shapes = _fit_shape_space(distances, origin, metric, max_mode_count)
    if examples[0].partners:
        components = [(space, shapes)]
        for partners in zip(*(example.partners for example in examples), strict=True):
            distances = np.concatenate([partner.distances for partner in partners])
            centre = distances.shape[1] // 2, distances.shape[2] // 2
            components.append(_fit_shape_space(distances, centre, metric, max_mode_count))
        poses = np.concatenate([np.stack([partner.poses for partner in example.partners], 1) for example in examples])
        space, shapes, kernel_size, persistence = _couple_components(components, poses, pair_starts, sources)
    else:
        kernel_size, persistence = estimate_temporal_kernel(shapes[pair_starts], shapes[pair_starts + 1], sources)

    class_names, classes = np.unique([example.class_name for example in examples], return_inverse=True)
    prior = ShapePrior(
        space=space,
        before=shapes[pair_starts],
        after=shapes[pair_starts + 1],
        representatives=np.unique(example_of_pair, return_index=True)[1],
        classes=classes[example_of_pair],
        class_names=tuple(map(str, class_names)),
        kernel_size=kernel_size,
        persistence=persistence,
    )
    if isinstance(space, GroupSpace):
        indices = _subsample_indices(len(pair_starts))
        prior = replace(prior, relative_pose=_learn_relative_pose(space, prior.before[indices], sources[indices]))
    return prior


def cross_validate_dice(prior: ShapePrior, examples: Sequence[TrainingExample], test_count: int) -> float | None:
    """Score how well each shape is reconstructed as the kernel-weighted mean of the shapes of all other sources.

    Parameters
    ----------
    prior : ShapePrior
    examples : sequence of TrainingExample
        Those that `prior` was learned from.
    test_count : int
        Only the first `test_count` examples are scored.

    Returns
    -------
    float or None
        The mean Dice coefficient of their first frames. None if there is only one source.
    """
    sources = np.array([example.source for example in examples])
    test_indices = _subsample_indices(test_count)
    shapes = prior.before[prior.representatives]
    weights = -0.5 * cdist(shapes[test_indices], shapes, "sqeuclidean") / prior.kernel_size**2
    weights[sources[test_indices, None] == sources] = -np.inf
    if np.isinf(weights).all(1).any():
        return None
    normalise_rows(weights)
    distances = np.stack([_flatten_first_frame(example) for example in examples])
    predicted = weights @ distances < 0
    expected = distances[test_indices] < 0
    return float(np.mean(2 * (predicted & expected).sum(1) / np.maximum(predicted.sum(1) + expected.sum(1), 1)))


def estimate_kernel_size(points: Array, sources: Array) -> float:
    """Estimate an isotropic Gaussian kernel's σ by leave-one-source-out maximum likelihood (paper, section 2.2).

    Parameters
    ----------
    points : (n, dimension_count) ndarray
    sources : (n,) int ndarray
        The source of each point.

    Returns
    -------
    float
        In the units of `points`.
    """
    test_indices = _subsample_indices(len(points))
    dimension_count = points.shape[1]
    squared_distances = cdist(points[test_indices], points, "sqeuclidean")
    log_mask = np.where(sources[test_indices, None] == sources, -np.inf, 0.0)

    def compute_loss(log_size: float) -> float:
        """Return the mean negative log likelihood, up to a constant."""
        log_likelihoods = normalise_rows(log_mask - 0.5 * squared_distances * np.exp(-2 * log_size))
        return float(dimension_count * log_size - log_likelihoods.mean())

    log_rms_distance = 0.5 * np.log(squared_distances.mean() / dimension_count + 1e-9)
    bounds = log_rms_distance - 4, log_rms_distance + 1
    return float(np.exp(optimize.minimize_scalar(compute_loss, bounds=bounds).x))


def estimate_temporal_kernel(before: Array, after: Array, sources: Array) -> tuple[float, float]:
    """Estimate the two parameters of a `ShapePrior`'s kernel, by leave-one-source-out maximum likelihood.

    Parameters
    ----------
    before, after : (pair_count, mode_count) ndarray
        The coefficients at t−1 and at t.
    sources : (pair_count,) int ndarray

    Returns
    -------
    kernel_size : float
        σ, from the likelihood of `before`.
    persistence : float
        ρ, from the likelihood of `after` given `before`.
    """
    test_indices = _subsample_indices(len(before))
    kernel_size = estimate_kernel_size(before, sources)
    squared_before = cdist(before[test_indices], before, "sqeuclidean")
    squared_after = cdist(after[test_indices], after, "sqeuclidean")
    changes = after - before
    # The inner products of the differences at t−1 and at t, by the polarization identity.
    inner_products = 0.5 * (squared_before + squared_after - cdist(changes[test_indices], changes, "sqeuclidean"))
    log_weights = np.where(sources[test_indices, None] == sources, -np.inf, -0.5 * squared_before / kernel_size**2)

    def compute_loss(log_complement: float) -> float:
        """Return the mean negative log likelihood, up to a constant, at ρ = 1 − exp(`log_complement`)."""
        persistence = 1 - np.exp(log_complement)
        variance = kernel_size**2 * (1 - persistence**2)
        squared_errors = squared_after - 2 * persistence * inner_products + persistence**2 * squared_before
        log_likelihoods = normalise_rows(log_weights - 0.5 * squared_errors / variance)
        return float(0.5 * before.shape[1] * np.log(variance) - log_likelihoods.mean())

    return kernel_size, float(1 - np.exp(optimize.minimize_scalar(compute_loss, bounds=(-7, 0)).x))


def is_time_dependent(prior: ShapePrior, times: Array, sources: Array) -> bool:
    """Return whether the pairs of one time point predict a held-out source's next shape better than all pairs do.

    Parameters
    ----------
    prior : ShapePrior
    times, sources : (pair_count,) int ndarray
        The time point and the source of each pair.
    """
    test_indices = _subsample_indices(len(times))
    pooled_logits = -0.5 * cdist(prior.before[test_indices], prior.before, "sqeuclidean") / prior.kernel_size**2
    pooled_logits[sources[test_indices, None] == sources] = -np.inf
    separate_logits = np.where(times[test_indices, None] == times, pooled_logits, -np.inf)
    innovations = prior.after - prior.persistence * prior.before

    def compute_error(logits: Array) -> float:
        """Return the summed squared error of the kernel-weighted prediction."""
        weights = logits.copy()
        normalise_rows(weights)
        return float(((weights @ innovations - innovations[test_indices]) ** 2).sum())

    return compute_error(separate_logits) < PARAMETERS.max_time_error_ratio * compute_error(pooled_logits)


def _subsample_indices(length: int) -> Array:
    """Return at most `max_test_count` evenly spaced indices below `length`."""
    stride = -(-length // PARAMETERS.max_test_count)
    return np.arange(0, length, stride)


def _flatten_first_frame(example: TrainingExample) -> Array:
    """Return φ of every component in the first frame, as one vector."""
    distances = [example.distances, *(partner.distances for partner in example.partners)]
    return np.concatenate([sequence[0].ravel() for sequence in distances])


def _couple_components(
    components: Sequence[tuple[ShapeSpace, Array]], poses: Array, pair_starts: Array, sources: Array
) -> tuple[GroupSpace, Array, float, float]:
    """Return a group's space, its coefficients, σ and ρ (paper Eq. 8 and 9).

    With each component's coefficients in units of its own σⱼ, the product of their kernels is one isotropic kernel.
    """
    spaces = []
    scaled_shapes = []
    for space, coefficients in components:
        component_kernel_size = estimate_kernel_size(coefficients[pair_starts], sources)
        spaces.append(replace(space, modes=space.modes * np.float32(component_kernel_size)))
        scaled_shapes.append(coefficients / component_kernel_size)
    shapes = np.hstack(scaled_shapes)
    kernel_size, persistence = estimate_temporal_kernel(shapes[pair_starts], shapes[pair_starts + 1], sources)

    # This kernel constrains the poses only weakly. The relative pose prior models their actual distribution.
    mean_distances = np.hypot(*poses[..., :2].T).mean(1)
    position_sigmas = PARAMETERS.partner_position_sigma + PARAMETERS.partner_distance_fraction * mean_distances
    pose_sigmas = np.full((len(position_sigmas), 2), PARAMETERS.partner_pose_sigmas)
    units = np.column_stack([position_sigmas, position_sigmas, pose_sigmas]) / kernel_size
    shapes = np.hstack([(poses / units).reshape(len(shapes), -1), shapes])
    return GroupSpace(tuple(spaces), units), shapes, kernel_size, persistence


def _learn_relative_pose(space: GroupSpace, shapes: Array, sources: Array) -> RelativePose:
    """Fit paper Eq. 11, with Q the inverse variance of each element of the moment pose."""
    states = np.hstack([np.zeros((len(shapes), FIRST_MODE)), shapes])
    stride = -(-len(states) // 30)  # 30 groups suffice for a mean
    arrangement = compute_mean_arrangement([space.linearise_curve(state) for state in states[::stride]])
    poses = np.stack([compute_moment_pose(space.linearise_curve(state), arrangement)[0] for state in states])
    sigmas = poses.std(0) + PARAMETERS.min_pose_width
    widths = np.hypot(sigmas * estimate_kernel_size(poses / sigmas, sources), PARAMETERS.min_pose_width)
    return RelativePose(poses, widths, arrangement)


def _fit_shape_space(
    distances: Array, origin: tuple[int, int], metric: str, max_mode_count: int
) -> tuple[ShapeSpace, Array]:
    """Return the space of the leading principal components under `metric`, and each shape's coefficients."""
    flat = distances.reshape(len(distances), -1)
    features = _embed_shapes(flat, metric)
    features -= features.mean(0)

    # Decompose whichever is smaller: the Gram matrix or the scatter matrix.
    is_wide = features.shape[0] < features.shape[1]
    products = features @ features.T if is_wide else features.T @ features
    mode_count = min(max_mode_count, len(products))
    index_range = len(products) - mode_count, len(products) - 1
    variances, vectors = linalg.eigh(products / len(flat), subset_by_index=index_range)
    significant = np.flatnonzero(variances > 1e-6 * variances[-1])[::-1]
    variances = variances[significant]
    vectors = vectors[:, significant]
    vectors *= np.sign(vectors[np.abs(vectors).argmax(0), np.arange(len(significant))])  # a deterministic sign
    scores = vectors * np.sqrt(len(flat) * variances) if is_wide else features @ vectors

    # All modes have one kernel size. Partial whitening keeps it from being far too wide for the minor ones.
    coefficients = (scores / variances**PARAMETERS.whitening_exponent).astype(np.float64)
    mean = flat.mean(0)
    grid_shape = distances.shape[1:]
    modes = (flat - mean).T @ coefficients / (coefficients**2).sum(0)  # regresses φ on the coefficients
    modes = np.ascontiguousarray(modes.reshape(*grid_shape, -1), np.float32)
    return ShapeSpace(mean.reshape(grid_shape), modes, origin), coefficients


def _embed_shapes(flat: Array, metric: str) -> Array:
    """Map (n, pixel_count) signed distances to vectors whose Euclidean distance is `metric`."""
    if metric == "overlap":  # approximates the area of the symmetric difference
        return np.asarray(np.tanh(flat / 2) / np.float32(np.sqrt(flat.shape[1])))
    weights: Array = np.ones(flat.shape[1], np.float32)  # thesis Eq. 2.25
    if metric == "weighted":  # by how often a pixel is in or near a shape
        occupancy = np.exp(-0.5 * (np.maximum(flat, 0) / PARAMETERS.band_sigma) ** 2).mean(0)
        weights = np.sqrt(occupancy) + PARAMETERS.background_weight
    return np.asarray(flat * np.sqrt(weights / weights.sum()))
