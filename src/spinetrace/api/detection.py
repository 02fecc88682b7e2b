"""The detection stage: from an image to one seed per spine."""

from datetime import timedelta
from typing import Any

import pandas as pd

from spinetrace.api.inputs import (
    DETECTED_COLUMN,
    AnyPath,
    ProgressCallback,
    TableInput,
    TimesInput,
    load_image,
    load_prior,
    load_table,
)
from spinetrace.core.image.corrections.options import FramesInput, NamesInput
from spinetrace.core.image.segmentation import Seed
from spinetrace.core.image.series import PixelSize
from spinetrace.core.priors.shapes import ShapePrior
from spinetrace.core.settings import Settings
from spinetrace.io.calibration import build_series
from spinetrace.io.kernels import compile_kernels
from spinetrace.io.tables import read_landmarks
from spinetrace.project.project import Project
from spinetrace.project.seeding import parse_landmark_table
from spinetrace.project.state import ProjectState

_SEED_DTYPES = {"spine": int, "frame": int, "y": float, "x": float, "z": float}


def detect(
    image: Any,
    *,
    pixel_size: PixelSize | None = None,
    z_step: float | None = None,
    times: TimesInput | None = None,
    frame_interval: float | str | timedelta | None = None,
    axes: str | None = None,
    channel: int | None = None,
    stage_position: int | None = None,
    skip_corrections: NamesInput = None,
    omit_frames: FramesInput = None,
    landmarks: TableInput | None = None,
    prior: ShapePrior | AnyPath | None = None,
    sensitivity: float = Settings.sensitivity,
    threads: int = Settings.threads,
    progress: ProgressCallback | None = None,
) -> pd.DataFrame:
    """Detect the spines of a time series, without tracking them.

    ``track(image, detect(image))`` gives the same result as ``track(image)``.

    Parameters
    ----------
    image, pixel_size, z_step, times, frame_interval, axes, channel, stage_position, landmarks, prior, progress
        As for `track`. The times determine which frames belong to one imaging session.
    skip_corrections, omit_frames
        As for `track`.
    sensitivity : float
        From 0 to 1. A higher value detects fainter spines, and more false positives.
    threads : int
        The number of threads. 0 chooses it automatically.

    Returns
    -------
    DataFrame
        One row per spine, from left to right. The columns are ``spine`` (from 1), ``frame`` (from 0), ``y`` and ``x``
        (the head, in pixels), for z-stacks ``z`` (in slices), and ``detected`` (True). The last tells `track` that
        every session was searched, so that it counts gains.

    Raises
    ------
    InputError
        If an argument is invalid, or `prior` is not a prior of spines.
    """
    settings = Settings(sensitivity=sensitivity, threads=threads)
    shape_prior = load_prior(prior)
    loaded_image, _ = load_image(image, axes, channel, stage_position)
    series = build_series(
        loaded_image,
        pixel_size=pixel_size,
        z_step=z_step,
        times=times,
        frame_interval=frame_interval,
        zoom=shape_prior.zoom,
        skip_corrections=skip_corrections,
        omit_frames=omit_frames,
    )
    state = ProjectState()
    if landmarks is not None:
        state.landmarks = parse_landmark_table(load_table(landmarks, read_landmarks), series)
    series.require_signal()
    compile_kernels()
    seeds = detect_seeds(Project(series, settings, shape_prior, state), progress)

    rows = [
        (spine, seed.frame, *series.convert_to_source(seed.frame, seed.position).to_yx())
        for spine, seed in seeds.items()
    ]
    table = pd.DataFrame(rows, columns=list(_SEED_DTYPES)).astype(_SEED_DTYPES)
    table[DETECTED_COLUMN] = True
    return table if series.is_stack else table.drop(columns="z")


def detect_seeds(project: Project, progress: ProgressCallback | None) -> dict[int, Seed]:
    """Run the detector on the series of a project.

    Parameters
    ----------
    project : Project
        Its state is not changed. It caches the detections, which tracking uses between imaging sessions.
    progress : callable or None
        Receives the completed and total steps.

    Returns
    -------
    dict of int to Seed
        By spine number, from 1 and from left to right.
    """
    return dict(enumerate(project.detect_spines(progress=progress), 1))
