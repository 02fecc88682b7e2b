"""Fits the constants behind `confidence` to real crops that did not train the built-in outline network."""

import argparse
import logging
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from crops import read_crop
from scipy import ndimage
from scipy.special import logit

import spinetrace
from spinetrace.core.models.spine import reliability

PEAK_PHOTON_COUNTS = np.inf, np.inf, 100, 25, 8  # in 0.01 µm², so that noisy images are calibrated too
CLICK_SIGMA_UM = 0.08


def score_click(crop, photon_count, rng):
    """Return the predictors of one outline, and its Dice coefficient with the expert's."""
    image = crop.image
    if np.isfinite(photon_count):
        gain = photon_count * (crop.pixel_size / 0.1) ** 2 / ndimage.maximum(image, crop.mask)
        image = rng.poisson(gain * image).astype(np.float32)
    y, x = crop.head_px + rng.normal(0, CLICK_SIGMA_UM / crop.pixel_size, 2)
    seeds = pd.DataFrame({"spine": [1], "frame": 0, "y": y, "x": x})
    with patch.object(
        reliability, "compute_reliability_features", wraps=reliability.compute_reliability_features
    ) as spy:
        mask = spinetrace.track(image, seeds, pixel_size=crop.pixel_size).labels[0] > 0
    dice = 2 * (mask & crop.mask).sum() / (mask.sum() + crop.mask.sum())
    return reliability.compute_reliability_features(*spy.call_args.args), dice


def main():
    """Fit the regression by least squares, and save its constants in the run's directory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="of the training run, for the constants")
    parser.add_argument("--crops", type=Path, nargs="+", required=True)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    logging.disable(logging.WARNING)
    rows = [score_click(read_crop(path), count, rng) for path in arguments.crops for count in PEAK_PHOTON_COUNTS]
    predictors, dice = map(np.array, zip(*rows, strict=True))
    targets = logit(dice.clip(0.2, 0.99))
    weights = np.linalg.lstsq(predictors, targets)[0]
    sigma = np.std(targets - predictors @ weights)
    np.save(arguments.directory / "dice_weights.npy", weights)
    np.save(arguments.directory / "dice_sigma.npy", sigma)
    print(
        f"weights {weights.round(3)}, σ {sigma:.3f}, correlation {np.corrcoef(predictors @ weights, targets)[0, 1]:.2f}"
    )


if __name__ == "__main__":
    main()
