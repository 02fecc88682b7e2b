"""The generated files that features.py times."""

from pathlib import Path

import numpy as np
import pandas as pd
import tifffile

from spinetrace.datasets.examples import compute_seeds
from spinetrace.datasets.series import Recipe, simulate
from spinetrace.datasets.shape_sets import generate_hand_set, render_with_noise

FRAME_COUNT, SLICE_COUNT, SPINE_COUNT = 5, 8, 7


class InputFiles:
    """Generates the input files, and holds their paths.

    Parameters
    ----------
    scale : int
        Multiplies the field and its spines, the masks, the frames of the hand, and the rows of the study.
    directory : Path
        Must not exist yet.
    """

    def __init__(self, scale: int, directory: Path) -> None:
        directory.mkdir()
        self.directory = directory
        self.output_directory = directory / "out"
        self.plane_series = directory / "flat.tif"
        self.stack_series = directory / "deep.tif"
        self.spine_masks = directory / "masks.tif"
        self.seeds = directory / "seeds.csv"
        self.times = directory / "days.csv"
        self.sheet = directory / "sheet.csv"
        self.hand_series = directory / "hands.tif"
        self.hand_seeds = directory / "click.csv"
        self.hand_masks = directory / "hand-masks"
        self.prior = directory / "hands.spineprior"
        self.project = directory / "work.spinetrace"
        self._write_spines(scale)
        self._write_hands(scale)
        self._write_study(scale)

    def _write_spines(self, scale: int) -> None:
        case = simulate(Recipe(frames=FRAME_COUNT, width=16 * scale, spines=SPINE_COUNT * scale, random_seed=300))
        slice_weights = np.exp(-0.5 * (np.arange(SLICE_COUNT) - (SLICE_COUNT - 1) / 2) ** 2)[:, None, None]
        stack = 100 + np.random.default_rng(0).poisson(np.maximum(case.frames[:, None] - 100.0, 0) * slice_weights + 1)
        _write_tiff(self.plane_series, case.frames, case.pixel_size, axes="TYX")
        _write_tiff(self.stack_series, stack, case.pixel_size, axes="TZYX", spacing=1)
        _write_tiff(self.spine_masks, case.labels, case.pixel_size, axes="TYX")
        case.seeds.to_csv(self.seeds, index=False)
        pd.DataFrame({"frame": range(FRAME_COUNT), "days": range(FRAME_COUNT)}).to_csv(self.times, index=False)

    def _write_hands(self, scale: int) -> None:
        hand, *training_hands = generate_hand_set()[: 7 * scale + 1]
        self.hand_masks.mkdir()
        for number, training_hand in enumerate(training_hands):
            tifffile.imwrite(self.hand_masks / f"{number}.tif", training_hand.labels, photometric="minisblack")
        frames = render_with_noise(hand.labels[[0, *[1] * (3 * scale - 1)]], 0.5, np.random.default_rng(0))
        tifffile.imwrite(self.hand_series, frames, photometric="minisblack", metadata={"axes": "TYX"})
        position = compute_seeds(hand)[1].position
        self.hand_seeds.write_text(f"spine,frame,y,x\n1,0,{position.y_px},{position.x_px}\n")

    def _write_study(self, scale: int) -> None:
        case = simulate(Recipe(frames=FRAME_COUNT, spines=SPINE_COUNT, random_seed=300))
        case.seeds.to_csv(self.directory / "row.csv", index=False)
        names = [f"row{number}.tif" for number in range(scale)]
        for name in names:
            _write_tiff(self.directory / name, case.frames, case.pixel_size, axes="TYX")
        pd.DataFrame({"image": names, "seeds": "row.csv"}).to_csv(self.sheet, index=False)


def _write_tiff(path, frames, pixel_size, **metadata):
    resolution = (1 / pixel_size,) * 2
    tifffile.imwrite(path, frames.astype("u2"), imagej=True, resolution=resolution, metadata={"unit": "um", **metadata})
