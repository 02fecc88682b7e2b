"""Converts the arguments of the public functions, each of which may be a file or an object in memory."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import date, timedelta
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from spinetrace.core.errors import InputError
from spinetrace.core.image.segmentation import Seed, Segmentation
from spinetrace.core.image.series import Series
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.priors.shapes import ShapePrior
from spinetrace.io.images import ImageSource, OpenedImage, open_array, open_image
from spinetrace.io.priors import load_builtin_prior, read_prior
from spinetrace.io.projects import PROJECT_SUFFIX
from spinetrace.io.segmentation_import import read_anchors
from spinetrace.io.tables import read_seeds
from spinetrace.project.label_masks import extract_label_anchors
from spinetrace.project.seeding import parse_seed_table

type AnyPath = str | PathLike[str]
type TableInput = pd.DataFrame | AnyPath
type TimesInput = Sequence[float | str | date | timedelta] | Array | AnyPath
type ProgressCallback = Callable[[int, int], None]
"""Called with the number of completed steps and the total number of steps."""

DETECTED_COLUMN = "detected"
"""The boolean column that distinguishes the detector's seeds from the user's clicks, in a DataFrame of seeds."""


def get_path(argument: object) -> Path | None:
    """Return `argument` as a path, or None if it is an object in memory."""
    return Path(argument) if isinstance(argument, str | PathLike) else None


def load_image(
    image: Any, axes: str | None, channel: int | None, stage_position: int | None
) -> tuple[OpenedImage, ImageSource | None]:
    """Open an image without reading its pixels.

    Parameters
    ----------
    image, axes, channel, stage_position
        As for `spinetrace.track`.

    Returns
    -------
    OpenedImage
        The frames and the calibration in the file's header.
    ImageSource or None
        What a project stores to open the image again. None for an array.

    Raises
    ------
    InputError
        If `image` is a project or cannot be read.
    """
    items = image if isinstance(image, list | tuple) else [image]
    paths = [path for path in map(get_path, items) if path]
    if not paths:
        array = image if hasattr(image, "shape") else np.asarray(image)
        return open_array(array, axes, channel), None
    if paths[0].suffix.lower() == PROJECT_SUFFIX:
        raise InputError(f"{paths[0].name} is a project, not an image. Open it in the window, or give its image.")
    source = ImageSource(paths[0], axes, channel, tuple(paths[1:]), stage_position)
    return open_image(source), source


def load_prior(prior: ShapePrior | AnyPath | None) -> ShapePrior:
    """Return `prior` itself, the prior in that file, or for None the built-in prior."""
    if isinstance(prior, ShapePrior):
        return prior
    return read_prior(Path(prior)) if prior else load_builtin_prior()


def load_table(table: TableInput, read_file: Callable[[Path], pd.DataFrame]) -> pd.DataFrame:
    """Return a table argument as a DataFrame.

    Parameters
    ----------
    table : DataFrame or path
        Or anything else that `pandas.DataFrame` accepts.
    read_file : callable
        Parses the file, if `table` is a path.

    Returns
    -------
    DataFrame
        Its columns and values are not validated.
    """
    if isinstance(table, str | PathLike):
        return read_file(Path(table))
    return pd.DataFrame(table)


def load_seed_table(table: TableInput, series: Series) -> pd.DataFrame:
    """Return a table with one position per spine.

    Parameters
    ----------
    table : DataFrame or path
        Seeds or reference positions.
    series : Series
        Its pixel size and shape resolve the units and axes of files from Fiji or napari.

    Returns
    -------
    DataFrame
        Positions in pixels and slices.
    """
    return load_table(table, lambda path: read_seeds(path, series.pixel_sizes, series.source_shape))


def load_seeds(seeds: TableInput, series: Series) -> dict[int, Seed]:
    """Return validated seeds by spine number.

    Parameters
    ----------
    seeds : DataFrame or path
        With the columns spine, frame, y, x and optionally z. A DataFrame may also have `DETECTED_COLUMN`.
    series : Series
        The series that the seeds must lie in.

    Returns
    -------
    dict of int to Seed
        In the order of the rows.
    """
    table = load_seed_table(seeds, series)
    spine_seeds = parse_seed_table(table, series)
    if {"spine", DETECTED_COLUMN} <= set(table.columns):
        detected_spines = set(table["spine"][table[DETECTED_COLUMN].eq(True)])
        for spine in spine_seeds.keys() & detected_spines:
            spine_seeds[spine] = replace(spine_seeds[spine], is_proposed=True)
    return spine_seeds


def load_labels(labels: Any, series: Series) -> dict[tuple[int, int], Segmentation]:
    """Return the user's segmentations by spine number and frame.

    Parameters
    ----------
    labels : array or path
        An integer label image of the shape of `series`, or a file of labels or ImageJ ROIs.
    series : Series
        The series that was segmented.

    Returns
    -------
    dict of (int, int) to Segmentation
        One for each non-zero label in each frame, not yet measured.
    """
    path = get_path(labels)
    return read_anchors(path, series) if path else extract_label_anchors(labels, series)
