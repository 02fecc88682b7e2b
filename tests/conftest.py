from dataclasses import replace

import numpy as np
import pytest
import tifffile
from hypothesis import HealthCheck, settings

import spinetrace
from spinetrace.core.image.series import Series
from spinetrace.datasets.series import Recipe, simulate
from spinetrace.datasets.stacks import StackRecipe, simulate_stacks
from spinetrace.io.kernels import compile_kernels
from spinetrace.io.priors import load_builtin_prior
from spinetrace.project.project import Project
from spinetrace.project.seeding import parse_seed_table
from spinetrace.project.state import ProjectState

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_configure():
    """Compile the kernels before the xdist workers start, so that they do not all compile them."""
    compile_kernels()


@pytest.fixture(autouse=True)
def recovery_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SPINETRACE_RECOVERY", str(tmp_path / "recovery"))
    return tmp_path / "recovery"


@pytest.fixture(scope="session")
def small_series():
    """Four spines in eight frames."""
    return simulate(Recipe(frames=8, height=8, width=10, pixel_size=0.08, spines=4, random_seed=3))


@pytest.fixture(scope="session")
def tracked_result(small_series):
    return spinetrace.track(small_series.frames, small_series.seeds.round(), pixel_size=small_series.pixel_size)


@pytest.fixture(scope="session")
def make_project(small_series, tracked_result):
    """A factory of independent projects that hold `tracked_result`."""

    def create_project():
        return Project(tracked_result.series, spinetrace.Settings(), load_builtin_prior(), tracked_result.state.copy())

    return create_project


@pytest.fixture(scope="session")
def track_in_project():
    """A function that tracks a simulation from its seeds and returns the project."""

    def track_simulation(simulation):
        series = Series(simulation.frames, simulation.pixel_size)
        state = ProjectState(parse_seed_table(simulation.seeds, series))
        project = Project(series, spinetrace.Settings(), load_builtin_prior(), state)
        project.track_all_spines()
        project.run_pending_jobs()
        return project

    return track_simulation


@pytest.fixture
def input_files(tmp_path, small_series):
    """The paths of the image and the seed table of `small_series`."""
    image_path = tmp_path / "série 1.tif"
    seeds_path = tmp_path / "seeds.csv"
    resolution = (1 / small_series.pixel_size,) * 2
    tifffile.imwrite(
        image_path, small_series.frames, imagej=True, resolution=resolution, metadata={"axes": "TYX", "unit": "um"}
    )
    small_series.seeds.round().to_csv(seeds_path, index=False)
    return image_path, seeds_path


@pytest.fixture(scope="session")
def compute_mean_dice():
    """A function that returns the Dice coefficient, averaged over the spines and frames of `true_labels`."""

    def compute_score(labels, true_labels):
        scores = []
        for frame_labels, true_frame_labels in zip(labels, true_labels, strict=True):
            for spine in np.unique(true_frame_labels)[1:]:
                mask = frame_labels == spine
                true_mask = true_frame_labels == spine
                scores.append(2 * (mask & true_mask).sum() / (mask.sum() + true_mask.sum()))
        return np.mean(scores)

    return compute_score


@pytest.fixture(scope="session")
def make_z_stacks():
    """A function that blurs planes into z-stacks of 1 µm slices, with frame i in focus at slice `depths[i]`."""

    def render_stacks(frames, depths, slices=12):
        slice_weights = np.exp(-0.5 * ((np.arange(slices) - np.reshape(depths, (-1, 1))) / 0.8) ** 2)
        intensity = np.maximum(frames - 100.0, 0)[:, None] * slice_weights[:, :, None, None]
        return (100 + np.random.default_rng(0).poisson(intensity + 2)).astype(np.uint16)

    return render_stacks


@pytest.fixture(scope="session")
def stack_file(tmp_path_factory, small_series, make_z_stacks):
    """A TIFF stack of the first four frames of `small_series`, which drifts from slice 3 to slice 6."""
    path = tmp_path_factory.mktemp("stack") / "stack.tif"
    metadata = {"axes": "TZYX", "unit": "um", "spacing": 1.0}
    stack = make_z_stacks(small_series.frames[:4], [3, 4, 5, 6])
    tifffile.imwrite(path, stack, imagej=True, resolution=(1 / small_series.pixel_size,) * 2, metadata=metadata)
    return path


@pytest.fixture(scope="session")
def day_stacks():
    """One dendrite on four days."""
    recipe = StackRecipe(days=(0, 4, 8, 12), size=(8, 10, 20), photons=120, loss_rate=0.2, axons=0, random_seed=2)
    return simulate_stacks(recipe)


@pytest.fixture(scope="session")
def day_marks(day_stacks):
    return day_stacks.truth.query("counted")[["spine", "frame", "z", "y", "x"]]


@pytest.fixture(scope="session")
def marked_project_path(tmp_path_factory, day_stacks, day_marks):
    image_path = tmp_path_factory.mktemp("days") / "days.tif"
    metadata = {"axes": "TZYX", "unit": "um", "spacing": day_stacks.z_step, "finterval": day_stacks.times[1]}
    resolution = (1 / day_stacks.pixel_size,) * 2
    tifffile.imwrite(image_path, day_stacks.frames, imagej=True, resolution=resolution, metadata=metadata)
    spinetrace.track(image_path, marks=day_marks, project=image_path.with_suffix(".spinetrace"))
    return image_path.with_suffix(".spinetrace")


@pytest.fixture(scope="session")
def unchecked_project_path(marked_project_path):
    """`marked_project_path` as if the tracker had found its states, so that none is confirmed."""
    days = spinetrace.Days.open(marked_project_path)
    segmentations = days.project.state.segmentations
    segmentations |= {cell: replace(segmentation, source="tracked") for cell, segmentation in segmentations.items()}
    path = marked_project_path.with_name("unchecked.spinetrace")
    days.save(path)
    return path
