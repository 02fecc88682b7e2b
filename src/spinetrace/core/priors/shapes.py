"""A learned prior: a shape space, the training pairs in it, and the parameters of their kernels."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from spinetrace.core.detection.adaptation import Detector
from spinetrace.core.levelset.group import AnyShapeSpace, GroupSpace
from spinetrace.core.levelset.space import FIRST_MODE
from spinetrace.core.networks.segmenter import Segmenter
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.matrices import normalise_rows
from spinetrace.core.priors.relative_pose import RelativePose

_NEAREST_PAIR_COUNT = 32  # used in one frame; the other pairs have negligible weight


@dataclass(frozen=True)
class PoseStatistics:
    """The distribution of poses in the training images of objects that are not spines.

    Attributes
    ----------
    zoom : float
        Working-grid pixels per image pixel, at most 1.
    angle_sigma : float
        The standard deviation of the angle, in radians.
    log_scale_sigma : float
        The standard deviation of the logarithm of the scale.
    """

    zoom: float
    angle_sigma: float
    log_scale_sigma: float


@dataclass(frozen=True, eq=False)
class ShapePrior:
    """A kernel density over pairs (shape at t−1, shape at t).

    The kernel is a Gaussian with size σ in both shapes and correlation ρ between them. Given the shape C′ at t−1,

        p(C | C′) = Σᵢ k(C′ − Cᵢᵗ⁻¹; σ) N(C; Cᵢᵗ + ρ (C′ − Cᵢᵗ⁻¹), σ² (1 − ρ²)) / Σᵢ k(C′ − Cᵢᵗ⁻¹; σ)

    At ρ = 0 that is thesis Eq. 3.7. With ρ > 0, a shape also retains its deviation from the training shapes.
    For a group, C comprises all its components, and the density at one time is paper Eq. 8.

    Attributes
    ----------
    space : ShapeSpace or GroupSpace
    before, after : (pair_count, mode_count) float64 ndarray
        The coefficients at t−1 and at t.
    representatives : (sequence_count,) int ndarray
        The index of the first pair of each training sequence.
    classes : (pair_count,) int ndarray
        Indices into `class_names`.
    class_names : tuple of str
    kernel_size : float
        σ, in the units of the coefficients.
    persistence : float
        ρ, for an interval of one frame.
    relative_pose : RelativePose or None
        For a group.
    pose_statistics : PoseStatistics or None
        None for spines.
    times : (pair_count,) int ndarray or None
        The frame of each row of `before`, if each time point has a separate training set.
    detector : Detector or None
        For spines: finds their heads.
    segmenter : Segmenter or None
        For spines: gives the data term.
    """

    space: AnyShapeSpace
    before: Array
    after: Array
    representatives: Array
    classes: Array
    class_names: tuple[str, ...]
    kernel_size: float
    persistence: float
    relative_pose: RelativePose | None = None
    pose_statistics: PoseStatistics | None = None
    times: Array | None = None
    detector: Detector | None = None
    segmenter: Segmenter | None = None

    @property
    def objects(self) -> str:
        """The object kind, as in `TrainingSettings`. It selects the model that tracks with this prior."""
        if self.pose_statistics is None:
            return "spine"
        return "generic" if self.component_count == 1 else "group"

    @property
    def component_count(self) -> int:
        """The number of curves in one state: 1 unless the prior is of a group."""
        return len(self.space.components) if isinstance(self.space, GroupSpace) else 1

    @property
    def time_points(self) -> int | None:
        """The length of the training sequences, if each time point has a separate training set."""
        return None if self.times is None else int(self.times.max()) + 2

    @property
    def zoom(self) -> float | None:
        """Working-grid pixels per image pixel. None for spines, whose grid follows from the pixel size."""
        return self.pose_statistics.zoom if self.pose_statistics else None

    def extract_component(self, index: int) -> ShapePrior:
        """Return the marginal prior of one component of a group, or this prior if it is not of a group.

        Parameters
        ----------
        index : int
            Of the component. Its coefficients are in units of its own kernel size, so the result's σ is 1.
        """
        if not isinstance(self.space, GroupSpace):
            return self
        span = self.space.mode_spans[index]
        columns = slice(span.start - FIRST_MODE, span.stop - FIRST_MODE)
        return replace(
            self,
            space=self.space.components[index],
            before=self.before[:, columns].copy(),
            after=self.after[:, columns].copy(),
            kernel_size=1.0,
            relative_pose=None,
        )

    def select_pairs(self, source_frame: int, target_frame: int) -> ShapePrior:
        """Return the prior for one transition between adjacent frames.

        Parameters
        ----------
        source_frame, target_frame : int
            If `target_frame` is the earlier one, the pairs are reversed.
        """
        pairs = slice(None) if self.times is None else self.times == min(source_frame, target_frame)
        before, after = self.before[pairs], self.after[pairs]
        if target_frame < source_frame:
            before, after = after, before
        return replace(self, before=before, after=after, classes=self.classes[pairs], times=None)

    def get_frame_shapes(self, frame: int) -> tuple[Array, Array]:
        """Return the training shapes that apply to one frame.

        Parameters
        ----------
        frame : int
            Ignored unless each time point has a separate training set.

        Returns
        -------
        shapes : (n, mode_count) ndarray
        classes : (n,) int ndarray
        """
        if self.times is None:
            last_pairs = np.r_[self.representatives[1:], len(self.before)] - 1
            return np.vstack([self.before, self.after[last_pairs]]), np.r_[self.classes, self.classes[last_pairs]]
        adjacent_frame = frame + 1 if frame <= self.times.max() else frame - 1
        transition_prior = self.select_pairs(frame, adjacent_frame)
        return transition_prior.before, transition_prior.classes

    @cached_property
    def _half_norms(self) -> Array:
        """½ |shape|² of each row of `before`."""
        return np.asarray(0.5 * (self.before**2).sum(1))

    def sample_shapes(self, class_name: str, sample_count: int, rng: np.random.Generator) -> list[Array]:
        """Draw typical shapes of one class, from kernels of half the prior's size.

        Parameters
        ----------
        class_name : str
            One of `class_names`.
        sample_count : int
        rng : numpy.random.Generator

        Returns
        -------
        list of (height, width) float32 ndarray
            Signed distance functions.
        """
        members = np.flatnonzero(self.classes == self.class_names.index(class_name))
        centres = self.before[rng.choice(members, sample_count)]
        return [self.space.compute_distance(shape) for shape in rng.normal(centres, self.kernel_size / 2)]

    def find_nearest_pairs(self, parents: Array, weights: Array) -> tuple[Array, Array, Array, Array]:
        """Find the k ≤ 32 training pairs whose first shapes are nearest to the mean shape of some particles.

        Parameters
        ----------
        parents : (n, state_size) float64 ndarray
            The particles' states at t−1.
        weights : (n,) ndarray
            The particles' weights, which sum to 1.

        Returns
        -------
        before, after : (k, mode_count) ndarray
        log_weights : (n, k) ndarray
            The log responsibility of each pair's t−1 kernel for each parent.
        pooled_log_weights : (1, k) ndarray
            The logarithm of the responsibilities, averaged over the parents.
        """
        shapes = parents[:, FIRST_MODE:]
        distances = self._half_norms - self.before @ (weights @ shapes)  # ½ |before − mean|², up to a constant
        pairs = distances.argpartition(min(_NEAREST_PAIR_COUNT, len(distances)) - 1)[:_NEAREST_PAIR_COUNT]
        before = self.before.take(pairs, 0)
        logits = (shapes @ before.T - self._half_norms[pairs]) / self.kernel_size**2
        responsibilities = logits.copy()
        log_weights = logits - normalise_rows(responsibilities)[:, None]
        return before, self.after.take(pairs, 0), log_weights, np.log(weights @ responsibilities + 1e-300)[None]
