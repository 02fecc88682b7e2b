"""Series with ground truth: simulated, or read from a directory of cases."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from spinetrace.datasets.series import Recipe, Simulation, simulate
from spinetrace.io.images import ImageSource, open_image

RECIPE_OPTIONS = {"steps": {2: (5, 3.0), 5: (5, 0.5)}, "lives": {3: range(9)}, "frames": 16}
RECIPES = {
    "bright": Recipe(**RECIPE_OPTIONS, random_seed=101),
    "dim": Recipe(**RECIPE_OPTIONS, photons=12, random_seed=102),
    "crowded": Recipe(**RECIPE_OPTIONS, spines=20, random_seed=103),
    "coarse": Recipe(**RECIPE_OPTIONS, pixel_size=0.13, blur=0.17, random_seed=104),
    "lost-lines": Recipe(**RECIPE_OPTIONS, photons=60, lost_frames=(6, 10, 11), random_seed=105),
}


def load_cases(description):
    """Return (name, simulation, seeds) for each case that the command line selects.

    Parameters
    ----------
    description : str
        The help text of the script.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "directory",
        nargs="?",
        type=Path,
        help="one subdirectory per case, with image.tif, seeds.csv, truth.tif and truth.csv",
    )
    directory = parser.parse_args().directory
    if directory is None:
        simulations = {name: simulate(recipe) for name, recipe in RECIPES.items()}
        return [(name, case, case.seeds) for name, case in simulations.items()]
    return [(path.name, read_case(path), pd.read_csv(path / "seeds.csv")) for path in sorted(directory.iterdir())]


def read_case(directory):
    """Read the case in `directory`. A real series has annotated positions, but its `labels` are None."""
    image = open_image(ImageSource(directory / "image.tif"))
    truth = pd.read_csv(directory / "truth.csv").query("present == 1")
    labels_path = directory / "truth.tif"
    labels = np.asarray(open_image(ImageSource(labels_path)).frames) if labels_path.exists() else None
    return Simulation(np.asarray(image.frames), labels, truth, image.pixel_size)


def compute_dice(first, second):
    """Return the Dice coefficient of two boolean masks, or 0 if both are empty."""
    return 2 * np.count_nonzero(first & second) / max(np.count_nonzero(first) + np.count_nonzero(second), 1)
