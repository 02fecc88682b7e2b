"""Times the job through Python and the command, as ratios from one run. For Linux and macOS."""

import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import tifffile

import spinetrace
from spinetrace.datasets.series import Recipe, simulate
from spinetrace.io.priors import load_builtin_prior
from spinetrace.io.sample import SAMPLE_IMAGE, SAMPLE_SEEDS

LIBRARIES = "numba, numpy, pandas, scipy.fft, scipy.ndimage, scipy.optimize, scipy.spatial, skimage.measure, tifffile"


def measure_seconds(action, repeat_count=3):
    """Return the minimum wall time of `action` over `repeat_count` calls."""
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        action()
        durations.append(time.perf_counter() - start)
    return min(durations)


def make_tracking_action(case, **options):
    """Return a function that tracks `case` with `options`."""
    return lambda: spinetrace.track(case.frames, case.seeds, pixel_size=case.pixel_size, **options)


def measure_process(*arguments, **variables):
    """Run Python with `arguments` and environment `variables`. Return its seconds and its peak resident memory."""
    start = time.perf_counter()
    discard_stdout = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    child = os.posix_spawn(
        sys.executable, [sys.executable, *map(str, arguments)], os.environ | variables, file_actions=discard_stdout
    )
    _, status, usage = os.wait4(child, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss


def prepare_long_series(case, frame_count, directory):
    """Write `case` forwards and backwards to `frame_count` frames.

    Return a function that tracks the file in Python, and the command's peak memory on it.
    """
    path = directory / f"{frame_count}.tif"
    cycle = np.concatenate([case.frames, case.frames[::-1]])
    tifffile.imwrite(
        path,
        (cycle[index % len(cycle)] for index in range(frame_count)),
        shape=(frame_count, *case.frames.shape[1:]),
        dtype=case.frames.dtype,
    )
    seeds = directory / "seeds.csv"
    case.seeds.to_csv(seeds, index=False)
    command = (
        "-m",
        "spinetrace",
        "track",
        path,
        "--seeds",
        seeds,
        "--pixel-size",
        case.pixel_size,
        "--out",
        directory / "out",
    )
    return (lambda: spinetrace.track(path, seeds, pixel_size=case.pixel_size, out=directory / "out")), measure_process(
        *command
    )[1]


def replicate_shapes(prior, factor):
    """Return `prior` with `factor` times the shapes. Each copy is perturbed, so that all kernels contribute."""
    offsets = np.random.default_rng(0).normal(0, prior.kernel_size / 2, (factor, *prior.before.shape))
    return replace(
        prior,
        before=np.vstack(prior.before + offsets),
        after=np.vstack(prior.after + offsets),
        classes=np.tile(prior.classes, factor),
        representatives=np.concatenate([prior.representatives + index * len(prior.before) for index in range(factor)]),
    )


small_case = simulate(Recipe())
wide_case = simulate(Recipe(width=160, spines=70))
with tempfile.TemporaryDirectory() as name:
    directory = Path(name)
    # A child inherits its parent's peak memory, so these run before anything is tracked here.
    sample = "-m", "spinetrace", "track", SAMPLE_IMAGE, "--seeds", SAMPLE_SEEDS, "--out", directory
    command, imports = (
        min(measure_process(*arguments) for _ in range(4))[0] for arguments in (sample, ("-c", f"import {LIBRARIES}"))
    )
    first_command, _ = measure_process(*sample, NUMBA_CACHE_DIR=str(directory / "empty-cache"))
    (track_short, short_memory), (track_long, long_memory) = (
        prepare_long_series(small_case, frames, directory) for frames in (100, 1000)
    )
    baseline = measure_seconds(make_tracking_action(small_case), 4)
    large_prior = replicate_shapes(load_builtin_prior(), 10)
    for label, action in {
        "one thread / default:": make_tracking_action(small_case, threads=1),
        "640 particles / 64:": make_tracking_action(small_case, particles=640),
        "ten times the field and spines:": make_tracking_action(wide_case),
        "ten times the training shapes:": make_tracking_action(small_case, prior=large_prior),
    }.items():
        print(f"{label:32} {measure_seconds(action) / baseline:.2f}")
    one_thread, two_threads = (measure_seconds(make_tracking_action(wide_case, threads=count)) for count in (1, 2))
    print(f"70 spines, one thread / two:     {one_thread / two_threads:.2f}")
    small_field, wide_field = (
        measure_seconds(lambda case=case: spinetrace.track(case.frames, pixel_size=case.pixel_size))
        for case in (small_case, wide_case)
    )
    print(f"ten times the field, no seeds:   {wide_field / small_field:.2f}")
    print(f"1000 frames / 100, time:         {measure_seconds(track_long, 1) / measure_seconds(track_short):.2f}")
    print(f"1000 frames / 100, peak memory:  {long_memory / short_memory:.2f}")
    print(f"first command / a later one:     {first_command / command:.2f}")
    print(f"command on the sample / imports: {command / imports:.2f}")
