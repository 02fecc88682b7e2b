import numpy as np
import pytest
import tifffile
from click.testing import CliRunner
from scipy.spatial.distance import cdist

import spinetrace
from spinetrace.cli import command_group
from spinetrace.datasets.stacks import StackRecipe, simulate_stacks
from spinetrace.io.priors import load_builtin_prior, read_prior


def simulate_marked_image(directory, random_seed):
    """Write a stack, and return its path and the marks of a laboratory that counts only large spines."""
    simulation = simulate_stacks(StackRecipe(days=(0,), size=(6, 9, 40), density=1.0, axons=0, random_seed=random_seed))
    metadata = {"axes": "TZYX", "unit": "um", "spacing": simulation.z_step}
    path = directory / f"{random_seed}.tif"
    tifffile.imwrite(
        path, simulation.frames, imagej=True, resolution=(1 / simulation.pixel_size,) * 2, metadata=metadata
    )
    positions = simulation.truth[["z", "y", "x"]]
    max_position = np.subtract(simulation.frames.shape[1:], 1)
    is_inside = ((positions > 0) & (positions < max_position)).all(axis=1)
    is_large = simulation.truth.volume_um3 > 0.2
    return path, simulation.truth[is_inside & is_large][["spine", "frame", "z", "y", "x"]]


@pytest.fixture(scope="module")
def project_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("adapting")
    spinetrace.track(*simulate_marked_image(directory, 0), project=directory / "marked.spinetrace")
    return directory / "marked.spinetrace"


def test_prior_trained_on_marks_improves_detection_in_another_image(project_path, tmp_path):
    invocation = CliRunner().invoke(
        command_group, ["train", str(project_path), "--out", str(tmp_path / "lab.spineprior")]
    )
    assert "The detector has learned from" in invocation.output
    image, marks = simulate_marked_image(tmp_path, 1)

    def compute_f1_score(prior):
        detections = spinetrace.track(image, prior=prior).measurements
        distances_px = cdist(marks[["y", "x"]], detections[["y", "x"]]).min(1)
        return 2 * (distances_px < 5).sum() / (len(marks) + len(detections))

    assert compute_f1_score(tmp_path / "lab.spineprior") > compute_f1_score(None) + 0.05
    np.testing.assert_array_equal(read_prior(tmp_path / "lab.spineprior").before, load_builtin_prior().before)


def test_duplicate_project_is_used_once(project_path):
    assert spinetrace.train([project_path, project_path]).summary() == spinetrace.train(project_path).summary()


def test_training_rejects_too_few_points(input_files, tmp_path):
    spinetrace.track(*input_files, method="static", project=tmp_path / "few.spinetrace")
    with pytest.raises(spinetrace.InputError, match=r"few\.spinetrace.*needs 5 points"):
        spinetrace.train(tmp_path / "few.spinetrace", out=tmp_path / "lab.spineprior")
    assert not (tmp_path / "lab.spineprior").exists()
