"""Adapts the outline network to a user's masks, by refitting its linear readout."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from scipy.special import expit

from spinetrace.core.errors import InputError
from spinetrace.core.image.binned_frame import BinnedFrame
from spinetrace.core.image.series import Series
from spinetrace.core.models.spine.windows import extract_input_window
from spinetrace.core.networks.outline_inputs import WINDOW_SIDE, apply_symmetry, build_window
from spinetrace.core.networks.segmenter import Adaptation, Segmenter
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.distance import compute_signed_distance, find_deepest_point
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.priors.masks import Comparison, TrainingMask


class Parameters(NamedTuple):
    """The constants of pixel sampling, cross-validation and the readout's prior."""

    max_frames_per_mask: int = 3  # further frames of one spine add little
    max_mask_count: int = 300  # bounds the time; 17 weights need no more
    max_run_count: int = 900  # of the network
    fold_count: int = 5
    margin: int = 4  # grid pixels around any convention's mask, beyond which pixels are sampled sparsely
    far_stride: int = 16  # one in this many of those pixels is sampled
    correlated_pixels: float = 15.0  # that count as one observation
    weight_sigma: float = 0.5  # of each weight about the built-in one, in logits for each σ of its feature
    convention_sigma: float = 1.0  # of the step towards each of the other conventions


PARAMETERS = Parameters()


class _Pixels(NamedTuple):
    """One spine's training pixels: (n, feature_count + 1) features that end in 1, (n,) targets and (n,) weights."""

    features: Array
    targets: Array
    weights: Array


def attach_images(
    masks: Sequence[TrainingMask], series: Series, other_heads: Mapping[int, Array] | None = None
) -> list[TrainingMask]:
    """Return `masks` with the windows of `series` that they were drawn on.

    Parameters
    ----------
    masks : sequence of TrainingMask
        With `origins` in the pixels of `series`.
    series : Series
    other_heads : mapping of int to (n, 3) ndarray, optional
        By frame, as `extract_input_window` takes them. By default, those of `masks`.

    Raises
    ------
    InputError
        If a mask has no frame number in a series of several frames, or lies outside the series.
    """
    by_frame: defaultdict[int, list[tuple[int, Patch, float | None]]] = defaultdict(list)
    for index, mask in enumerate(masks):
        frame_indices = np.unique(
            np.linspace(0, len(mask.frames) - 1, PARAMETERS.max_frames_per_mask).round().astype(int)
        )
        for frame_index in frame_indices:
            origin = mask.origins[frame_index]
            patch = Patch(origin.top, origin.left, mask.frames[frame_index])
            by_frame[_check_frame(mask.name, origin.frame, patch, series)].append((index, patch, origin.z))
    windows: list[list[Array]] = [[] for _ in masks]
    for frame, entries in by_frame.items():
        binned = BinnedFrame(series, frame)
        heads = []
        for _, patch, z in entries:
            head_grid = series.grid.to_grid(
                find_deepest_point(compute_signed_distance(patch.values)) + np.array([patch.top, patch.left])
            )
            heads.append((binned.estimate_peak_depth(head_grid, z), *head_grid))
        for (index, patch, _), head in zip(entries, np.array(heads), strict=True):
            neighbours = np.array(heads) if other_heads is None else other_heads[frame]
            window = extract_input_window(binned, head[1:], head[0], neighbours, WINDOW_SIDE)
            target = Patch(window.top, window.left, window.values[0]).crop_patch(series.grid.compute_coverage(patch, 0))
            windows[index].append(np.concatenate([window.values, target[None]]).astype(np.float16))
    return [replace(mask, windows=np.stack(mask_windows)) for mask, mask_windows in zip(masks, windows, strict=True)]


def _check_frame(name: str, frame: int | None, patch: Patch, series: Series) -> int:
    """Return the frame of a mask, after checking that the mask lies in `series`."""
    if frame is None and len(series) > 1:
        raise InputError(
            f"{name} does not state its frame, and its image has {len(series)}. "
            "Give the one frame that it was drawn on, or a mask for every frame."
        )
    height, width = series.plane_shape
    if (frame or 0) >= len(series) or min(patch.bottom, patch.right, height - patch.top, width - patch.left) <= 0:
        raise InputError(
            f"{name} lies outside its image, of shape {series.source_shape}. Give the image that it was drawn on."
        )
    return frame or 0


def adapt_segmenter(segmenter: Segmenter, masks: Iterable[TrainingMask]) -> tuple[Segmenter, list[Comparison]]:
    """Fit the outline network's readout to masks, by logistic regression with grouped cross-validation.

    Parameters
    ----------
    segmenter : Segmenter
        Supplies the network. Any earlier adaptation is discarded.
    masks : iterable of TrainingMask
        Those without `windows` are ignored.

    Returns
    -------
    segmenter : Segmenter
        With the built-in readout, unless the fitted one has a higher cross-validated Dice coefficient.
    comparisons : list of Comparison
        The cross-validated prediction for each mask that was used.
    """
    with_images = [mask for mask in masks if mask.windows is not None]
    if not with_images:
        return Segmenter(segmenter.network), []
    with_images = with_images[:: -(-len(with_images) // PARAMETERS.max_mask_count)]
    builtin = Segmenter(segmenter.network)
    window_sets = [np.asarray(mask.windows, np.float32) for mask in with_images]
    readouts = builtin.network.constants["readouts"].astype(float)
    run_count = int(np.clip(PARAMETERS.max_run_count // len(with_images), 3, 12))
    pixels = [_sample_pixels(builtin, windows, run_count) for windows in window_sets]
    # All the masks of one spine are near-duplicates, so they are assigned to the same fold.
    groups = np.unique([mask.spine or f"{index:05}" for index, mask in enumerate(with_images)], return_inverse=True)[1]
    folds = groups % PARAMETERS.fold_count
    spine_count = int(groups.max()) + 1
    fitted_readout = _fit_readout(pixels, readouts)
    fold_readouts = []
    for fold in range(folds.max() + 1):
        training_pixels = [sample for sample, sample_fold in zip(pixels, folds, strict=True) if sample_fold != fold]
        fold_readouts.append(_fit_readout(training_pixels, readouts) if spine_count > 1 else fitted_readout)
    comparisons = [
        _compare_readouts(builtin, fold_readouts[fold], windows[0])
        for fold, windows in zip(folds, window_sets, strict=True)
    ]
    dice_before, dice_after = np.mean([comparison.compute_dice() for comparison in comparisons], axis=0).tolist()
    readout = fitted_readout if dice_after > dice_before else readouts[0]
    adaptation = Adaptation(readout, spine_count, dice_before, dice_after if spine_count > 1 else None)
    return Segmenter(builtin.network, adaptation), comparisons


def _sample_pixels(segmenter: Segmenter, windows: Array, run_count: int) -> _Pixels:
    """Run the network on `run_count` augmented windows, and sample densely near the spine and sparsely elsewhere."""
    readouts = segmenter.network.constants["readouts"]
    samples = []
    footprint = np.ones((2 * PARAMETERS.margin + 1,) * 2, np.uint8)
    for run in range(run_count):
        window = apply_symmetry(windows[run % len(windows)], run)
        # A user's click is not exactly at the centre of the head.
        shift = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1)][run % 5]
        window = np.array([Patch(*shift, plane).crop_image(plane) for plane in window])
        features = segmenter.network.run(build_window(window[:3])[None])[0][0]
        features = np.vstack([features.reshape(len(features), -1), np.ones(WINDOW_SIDE**2, np.float32)]).T
        is_inside = ((features @ readouts.T).max(1) > -1).reshape(WINDOW_SIDE, WINDOW_SIDE) | (window[3] > 0)
        is_near = cv2.dilate(is_inside.astype(np.uint8), footprint).ravel() > 0
        is_sampled = (np.arange(len(is_near)) * 7 + run) % PARAMETERS.far_stride == 0
        is_selected = (is_near | is_sampled) & (window[1].ravel() > 0)
        weights = np.where(is_near, 1, PARAMETERS.far_stride) / (run_count * PARAMETERS.correlated_pixels)
        samples.append(
            (features[is_selected], window[3].ravel()[is_selected].clip(0, 1), weights[is_selected].astype(np.float32))
        )
    return _Pixels(*map(np.concatenate, zip(*samples, strict=True)))


def _fit_readout(pixels: Sequence[_Pixels], readouts: Array) -> Array:
    """Fit a logistic regression by damped Newton steps, with a Gaussian prior that is widest along the conventions."""
    features, targets, weights = map(np.concatenate, zip(*pixels, strict=True))
    directions = np.vstack([readouts[1:] - readouts[0], 0.3 * readouts[:1]])
    feature_sigmas = np.r_[features[:, :-1].std(0) + 0.1, 0.25]
    covariance = np.diag((PARAMETERS.weight_sigma / feature_sigmas) ** 2)
    precision = np.linalg.inv(covariance + PARAMETERS.convention_sigma**2 * directions.T @ directions)

    def compute_loss(readout: Array) -> float:
        """Return the weighted cross-entropy plus the prior's penalty."""
        logits = features @ readout.astype(np.float32)
        change = readout - readouts[0]
        return float(weights @ (np.logaddexp(0, logits) - targets * logits) + 0.5 * change @ precision @ change)

    readout = min(readouts, key=compute_loss)
    loss = compute_loss(readout)
    for _ in range(20):
        probabilities = expit(features @ readout.astype(np.float32))
        gradient = (weights * (probabilities - targets)) @ features + precision @ (readout - readouts[0])
        hessian = (features.T * (weights * probabilities * (1 - probabilities))) @ features + precision
        step = np.linalg.solve(hessian, gradient)
        new_loss = compute_loss(readout - step)
        while new_loss > loss and np.abs(step).max() > 1e-4:
            step /= 2
            new_loss = compute_loss(readout - step)
        readout = readout - step
        decrease = loss - new_loss
        loss = new_loss
        if decrease < 1e-3 * loss:
            break
    return np.asarray(readout)


def _compare_readouts(builtin: Segmenter, readout: Array, window: Array) -> Comparison:
    """Segment one window with the built-in readout and with `readout`."""
    features = builtin.network.run(build_window(window[:3])[None])[0][0]
    before, after = (
        (np.tensordot(weights[:-1], features, 1) + weights[-1] > 0) & (window[1] > 0)
        for weights in (builtin.readout, readout)
    )
    return Comparison(window[0], (window[3] > 0.5) & (window[1] > 0), before, after)
