"""Reads real crops, each with one spine that an expert segmented and classified."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import tifffile
from scipy import ndimage

from spinetrace.core.numerics.distance import compute_signed_distance, find_deepest_point


class Crop(NamedTuple):
    """One real spine: its image, the expert's mask, the head's (y, x), the pixel size in µm, and the class."""

    image: np.ndarray
    mask: np.ndarray
    valid: np.ndarray
    """False in the black corners that rotation left."""
    head_px: np.ndarray
    pixel_size: float
    class_name: str


def read_crop(directory):
    """`directory` holds `image.tif`, `truth.tif` and `truth.csv`, which has the head's y and x and the class."""
    with tifffile.TiffFile(directory / "image.tif") as file:
        pixel_count, microns = file.pages[0].tags["XResolution"].value
        image = file.asarray().squeeze().astype(np.float32)
    mask = tifffile.imread(directory / "truth.tif").squeeze() > 0
    truth = pd.read_csv(directory / "truth.csv").iloc[0]
    head_px = np.array([truth.y, truth.x], float)
    if not mask[*head_px.round().astype(int)]:
        head_px = find_deepest_point(compute_signed_distance(mask))
    black_regions = ndimage.label(image == 0)[0]
    corner_regions = np.setdiff1d(black_regions[[0, 0, -1, -1], [0, -1, 0, -1]], [0])
    valid = ~ndimage.binary_dilation(np.isin(black_regions, corner_regions), iterations=2) | mask
    return Crop(image, mask, valid, head_px, microns / pixel_count, truth["class"])
