"""Real images as examples for the detector: z-stacks with each spine's tip marked, and crops with one outline."""

import cv2
import numpy as np
import pandas as pd
import tifffile
from detector_examples import CELL_SIZE_UM, HEAD_SIGMA_UM, PLATEAU_GAIN, Example, render_heatmap
from outline_examples import compute_distance
from scipy.optimize import linear_sum_assignment
from scipy.special import expit

from spinetrace.core.detection.head_detection import detect_heads
from spinetrace.core.detection.network import ANY_HEAD_CHANNEL, HEAD_CHANNEL, OUTPUT_STRIDE, SHAFT_CHANNEL
from spinetrace.core.detection.normalization import INPUT_PITCH_UM, NormalizedImage

MAX_TIP_OFFSETS_UM = np.array([3.0, 1.1, 1.1])  # z, y and x from a tip to its head
LABELLED_RADIUS_UM = 3.0  # around the marks: further out there are dendrites that nobody marked
ZOOMS = 0.85, 1.0, 1.2
ANY_HEAD_WEIGHT = 0.6  # of that output's loss, since annotators skip heads that lie over the shaft


def convert_marked_stacks(directory, network):
    """`image.tif` is TZYX, from ImageJ. `truth.csv` has frame, z, y, x and spine, which is 0 on other dendrites."""
    with tifffile.TiffFile(directory / "image.tif") as file:
        pixel_count, microns = file.pages[0].tags["XResolution"].value
        frames, pixel_size_um, z_step = (
            file.asarray().astype(np.float32),
            microns / pixel_count,
            file.imagej_metadata["spacing"],
        )
    for frame, marks in pd.read_csv(directory / "truth.csv").groupby("frame"):
        tips = marks[["z", "y", "x"]].to_numpy() * [z_step, pixel_size_um, pixel_size_um]
        heads = _match_tips_to_heads(tips, detect_heads(network, frames[frame], (pixel_size_um, pixel_size_um), z_step))
        for zoom in ZOOMS:
            normalized_image = NormalizedImage(frames[frame], (zoom * pixel_size_um,) * 2, z_step)
            levels = np.interp(heads[:, 0] / z_step, normalized_image.level_slices, np.arange(len(normalized_image)))
            positions = np.column_stack([levels, zoom * (heads[:, 1:] + pixel_size_um / 2)])
            cells, marked_positions = (
                (len(normalized_image), *(side // OUTPUT_STRIDE for side in normalized_image.shape)),
                positions[marks.spine > 0],
            )
            targets, weights = np.zeros((2, *cells, 4), np.float16)
            targets[..., HEAD_CHANNEL] = targets[..., ANY_HEAD_CHANNEL] = render_heatmap(
                cells, positions, HEAD_SIGMA_UM, plateau=PLATEAU_GAIN
            )
            grid = CELL_SIZE_UM * (np.moveaxis(np.indices(cells[1:]), 0, -1) + 0.5)
            is_labelled_cell = (
                np.linalg.norm(grid[:, :, None] - marked_positions[:, 1:], axis=3).min(2) < LABELLED_RADIUS_UM
            )
            weights[..., HEAD_CHANNEL], weights[..., ANY_HEAD_CHANNEL] = (
                is_labelled_cell,
                ANY_HEAD_WEIGHT * is_labelled_cell,
            )
            yield Example(normalized_image, targets, weights, marked_positions)


def convert_outlined_crop(rng, crop, network):
    """Return an example from a random variant of `crop`, which is rotated, scaled, cropped and made noisy.

    Only one spine has a label. Elsewhere the target is `network`'s own output on the clean image, where it is certain.
    """
    side_px, angle = 128, rng.uniform(0, 2 * np.pi)
    step = INPUT_PITCH_UM / crop.pixel_size * np.exp(rng.normal(0, 0.17))
    head_px = side_px / 2 + rng.uniform(-25, 25, 2)
    rotation = (
        step * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * [1, rng.choice([1, -1])]
    )
    matrix = np.column_stack([rotation, crop.head_px[::-1] - rotation @ head_px[::-1]])

    def resample(plane):
        smooth = cv2.GaussianBlur(plane.astype(np.float32), (0, 0), 0.3 * step)
        return cv2.warpAffine(smooth, matrix, (side_px, side_px), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)

    image, mask, is_scanned = resample(crop.image), resample(crop.mask) > 0.5, resample(np.ones_like(crop.mask)) > 0.98
    direction = rng.normal(size=2)
    offsets = np.moveaxis(np.indices(image.shape), 0, -1) - head_px
    is_scanned &= offsets @ direction / np.linalg.norm(direction) < rng.uniform(
        10, 50
    )  # so that borders are uninformative
    valid = is_scanned & (resample(crop.valid) > 0.98)
    clean = NormalizedImage(np.where(valid, image, np.nan), (INPUT_PITCH_UM, INPUT_PITCH_UM))
    teacher = np.moveaxis(expit(network.run(clean.extract_window(0, 0, 0, side_px, side_px)[None])[1][0]), 0, -1)
    image = image ** np.exp(rng.normal(0, 0.15))
    image = np.minimum(image / image[mask].max(), rng.choice([np.inf, np.inf, rng.uniform(0.7, 2)]))
    if rng.random() < 0.6:
        photons = np.exp(rng.uniform(np.log(15), np.log(1000)))
        image = rng.poisson(photons * (image + rng.uniform(0, 0.1) * valid)) / photons
    normalized_image = NormalizedImage(
        np.where(valid if rng.random() < 0.5 else is_scanned, image, np.nan), (INPUT_PITCH_UM, INPUT_PITCH_UM)
    )
    head = np.array([[0, *(INPUT_PITCH_UM * (head_px + 0.5))]])
    peak = render_heatmap((1, *teacher.shape[:2]), head, HEAD_SIGMA_UM, plateau=PLATEAU_GAIN)[0]
    is_labelled = compute_distance(mask)[::OUTPUT_STRIDE, ::OUTPUT_STRIDE] < 1.5
    targets, weights = teacher.copy(), np.zeros_like(teacher)
    for output in HEAD_CHANNEL, ANY_HEAD_CHANNEL:
        is_empty = cv2.dilate(teacher[..., ANY_HEAD_CHANNEL].copy(), np.ones((5, 5), np.uint8)) < 0.12
        targets[..., output] = np.where(is_labelled, peak, teacher[..., output])
        weights[..., output] = np.where(is_labelled, 1.5, is_empty)
    weights[..., SHAFT_CHANNEL] = 0.5 * ~is_labelled
    return Example(normalized_image, targets[None].astype(np.float16), weights[None].astype(np.float16), head)


def _match_tips_to_heads(tips, peaks):
    """The simulator marks the centres of heads, so each tip is moved to the peak that the network has for it."""
    distances = np.linalg.norm((tips[:, None] - peaks.positions_um) / MAX_TIP_OFFSETS_UM, axis=2)
    rows, columns = linear_sum_assignment(np.where(distances < 1, distances - 0.2 * peaks.spine_logits, 2))
    rows, columns = (indices[distances[rows, columns] < 1] for indices in (rows, columns))
    heads = tips.copy()
    heads[rows] += (peaks.positions_um[columns] - tips[rows]) * [0.6, 1, 1]
    return heads
