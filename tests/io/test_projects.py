import io
import json
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile

import spinetrace
from spinetrace import InputError
from spinetrace.analysis.results import Result
from spinetrace.io.images import ImageSource
from spinetrace.io.priors import read_prior
from spinetrace.io.projects import ImageUnavailableError, ProjectSnapshot, open_project

DATA_DIRECTORY = Path(__file__).parent.parent / "data"
INVALID_VALUES = ({"?": [[]]}, float("nan"))


@pytest.fixture
def project_path(make_project, input_files, tmp_path):
    path = tmp_path / "work.spinetrace"
    ProjectSnapshot.from_project(make_project(), ImageSource(input_files[0])).write_file(path)
    return path


def test_format_5_project_loads_completely():
    """Frame 1 has a scan offset, the root is at the far end of the dendrite, and the first day is scored."""
    project, _ = open_project(DATA_DIRECTORY / "format-5.spinetrace")
    result = Result(project)
    np.testing.assert_array_equal(result.labels, tifffile.imread(DATA_DIRECTORY / "format-5-labels.tif"))
    stored_table = pd.read_csv(DATA_DIRECTORY / "format-5-measurements.csv")
    for column in "y", "x", "volume", "event_probability", "path_distance":
        assert stored_table[column].notna().any()
        np.testing.assert_allclose(result.measurements[column].astype(float), stored_table[column], atol=0.05)
    assert result.measurements.state.tolist() == stored_table.state.tolist()
    assert project.state.tree.points_um[0, 2] == pytest.approx(13.9, abs=0.1)
    assert list(project.state.scored_frames) == [0]


def test_format_4_files_load_completely():
    project, _ = open_project(DATA_DIRECTORY / "format-4.spinetrace")
    result = Result(project)
    np.testing.assert_array_equal(result.labels, tifffile.imread(DATA_DIRECTORY / "format-4-labels.tif"))
    expected_table = pd.read_csv(DATA_DIRECTORY / "format-4-measurements.csv").drop(
        columns=["dendrite", "position"]
    )  # not stored
    pd.testing.assert_frame_equal(result.measurements[expected_table.columns], expected_table, check_dtype=False)
    assert [mask.mask.windows.shape for mask, _ in project.training_masks] == [(1, 4, 64, 64)] * 3
    segmenter = read_prior(DATA_DIRECTORY / "format-4.spineprior").segmenter
    assert segmenter.adaptation.spine_count == 3
    assert segmenter.network.graph == project.prior.segmenter.network.graph


def test_format_3_prior_keeps_its_stored_detector():
    """The expected logits are those of format 3's forward pass, on the same input."""
    network = read_prior(DATA_DIRECTORY / "format-3.spineprior").detector.network
    logits = network.run(np.random.default_rng(0).random((1, 5, 64, 96), np.float32))[1]
    np.testing.assert_allclose(logits.mean((0, 2, 3)), [-8.550545, -7.857215, -5.489076, -8.001084], atol=1e-3)


def test_truncated_network_graph_is_reported_as_corrupt(tmp_path):
    with (
        zipfile.ZipFile(DATA_DIRECTORY / "format-4.spineprior") as source,
        zipfile.ZipFile(tmp_path / "a.zip", "w") as target,
    ):
        graph = io.BytesIO()
        np.save(graph, np.load(source.open("outline/graph.npy"))[:5000])
        for name in source.namelist():
            target.writestr(name, graph.getvalue() if name == "outline/graph.npy" else source.read(name))
    with pytest.raises(InputError, match="damaged"):
        read_prior(tmp_path / "a.zip")


def test_format_3_files_load_completely():
    project, _ = open_project(DATA_DIRECTORY / "format-3.spinetrace")
    result = Result(project)
    state = project.state
    np.testing.assert_array_equal(result.labels, tifffile.imread(DATA_DIRECTORY / "format-3-labels.tif"))
    expected_table = pd.read_csv(DATA_DIRECTORY / "format-3-measurements.csv").drop(
        columns=["dendrite", "position"]
    )  # not stored
    pd.testing.assert_frame_equal(result.measurements[expected_table.columns], expected_table, check_dtype=False)
    assert list(state.stretches) == [1]
    assert list(state.references) == [2]
    assert len(state.rejected_seeds) == 1
    assert state.classes == {(1, 1): "filopodium"}
    assert project.settings.objective_na == 1
    assert len(read_prior(DATA_DIRECTORY / "format-3.spineprior").detector.examples_by_image) == 1


def test_format_2_files_load_completely():
    project, _ = open_project(DATA_DIRECTORY / "format-2.spinetrace")
    result = Result(project)
    state = project.state
    np.testing.assert_array_equal(result.labels, tifffile.imread(DATA_DIRECTORY / "format-2-labels.tif"))
    expected_table = pd.read_csv(DATA_DIRECTORY / "format-2-measurements.csv").drop(
        columns=["dendrite", "position"]
    )  # not stored
    pd.testing.assert_frame_equal(result.measurements[expected_table.columns], expected_table, check_dtype=False)
    assert len(state.landmarks) == 6
    assert state.experiment.stimulated == (2,)
    assert project.series.z_step == 1
    prior = read_prior(DATA_DIRECTORY / "format-2.spineprior")
    assert prior.component_count == 2
    assert prior.zoom == 1
    assert prior.relative_pose.poses.shape == (4, 10)


def test_format_1_files_load_completely():
    """The files in `tests/data` represent what users have stored, so they must never be regenerated."""
    project, _ = open_project(DATA_DIRECTORY / "format-1.spinetrace")
    result = Result(project)
    np.testing.assert_array_equal(result.labels, tifffile.imread(DATA_DIRECTORY / "format-1-labels.tif"))
    expected_table = pd.read_csv(DATA_DIRECTORY / "format-1-measurements.csv")
    pd.testing.assert_frame_equal(result.measurements[expected_table.columns], expected_table, check_dtype=False)
    assert project.settings.particles == 32
    assert list(project.state.drawn_shafts) == [1]
    assert len(project.log) == 7
    assert len(project.training_masks) == 6
    assert project.state.seeds[3].initial_mask.values.any()
    project.track_all_spines()
    project.run_pending_jobs()
    np.testing.assert_array_equal(Result(project).labels[2] == 1, result.labels[2] == 1)
    assert read_prior(DATA_DIRECTORY / "format-1.spineprior").before.shape == project.prior.before.shape


def test_project_opens_after_moving_with_its_image(project_path, input_files, tracked_result, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    for path in (project_path, input_files[0]):
        shutil.move(path, tmp_path / "elsewhere")
    np.testing.assert_array_equal(
        Result(open_project(tmp_path / "elsewhere" / project_path.name)[0]).labels, tracked_result.labels
    )


def test_moved_or_modified_image_is_reported(project_path, input_files, small_series, tmp_path):
    moved_path = input_files[0].rename(tmp_path / "renamed.tif")
    with pytest.raises(ImageUnavailableError, match="Give its current path"):
        open_project(project_path)
    assert open_project(project_path, moved_path)[1].path == moved_path
    modified_frames = small_series.frames.copy()
    modified_frames[5, 9, 9] += 1
    tifffile.imwrite(input_files[0], modified_frames)
    with pytest.raises(ImageUnavailableError, match="not the image"):
        open_project(project_path)


def test_newer_and_corrupt_files_are_rejected(project_path, tmp_path):
    with pytest.raises(InputError, match="not a Spinetrace prior"):
        read_prior(project_path)
    with zipfile.ZipFile(tmp_path / "new.spinetrace", "w") as archive:
        archive.writestr("header.json", json.dumps({"format": "spinetrace-project", "version": 99}))
    with pytest.raises(InputError, match="newer Spinetrace"):
        open_project(tmp_path / "new.spinetrace")
    project_path.write_bytes(project_path.read_bytes()[:-500])
    with pytest.raises(InputError, match="damaged"):
        open_project(project_path)


def generate_corrupt_entries(entry):
    """Yield copies of the JSON value `entry`, each with one nested value replaced by an invalid one."""
    if isinstance(entry, dict):
        for key, value in entry.items():
            for invalid_value in (*INVALID_VALUES, *generate_corrupt_entries(value)):
                yield {**entry, key: invalid_value}
    elif isinstance(entry, list) and entry:
        max_count = 5 if np.isscalar(entry[0]) else 1
        for index, value in enumerate(entry[:max_count]):
            for invalid_value in (*INVALID_VALUES, *generate_corrupt_entries(value)):
                yield [*entry[:index], invalid_value, *entry[index + 1 :]]


def generate_corrupt_archives(members):
    header = json.loads(members["header.json"])
    for corrupt_header in ([], *generate_corrupt_entries(header)):
        yield members | {"header.json": json.dumps(corrupt_header)}
    if "seeds" in header:
        for change in (
            {"seeds": [[1, 99, 5, 5], *header["seeds"][1:]]},
            {"pending": [[77, 0]]},
            {"shafts": [[99, []]]},
        ):
            yield members | {"header.json": json.dumps(header | change)}
    for name in members:
        if name.endswith("base.npy"):  # of formats 1 to 3, and no longer read
            continue
        text_array = io.BytesIO()
        np.save(text_array, np.array([["text"]]))
        yield members | {name: text_array.getvalue()}
        yield members | {name: members[name][:20]}


@pytest.mark.parametrize("name", ["format-1.spinetrace", "format-2.spinetrace", "format-2.spineprior"])
def test_any_corruption_gives_a_one_line_error(name, tmp_path):
    path = tmp_path / name
    image_path = (DATA_DIRECTORY / name).with_suffix(".tif")
    read_file = read_prior if path.suffix == ".spineprior" else lambda path: open_project(path, image_path)
    with zipfile.ZipFile(DATA_DIRECTORY / name) as archive:
        members = {member_name: archive.read(member_name) for member_name in archive.namelist()}
    for corrupt_members in generate_corrupt_archives(members):
        with zipfile.ZipFile(path, "w") as archive:
            for member_name, data in corrupt_members.items():
                archive.writestr(member_name, data)
        with pytest.raises(InputError, match=rf"^{name} is not a Spinetrace \w+, or it is damaged\.$"):
            read_file(path)


def test_track_saves_a_new_project_but_overwrites_none(project_path, input_files, tracked_result, tmp_path):
    with pytest.raises(InputError, match="corrections"):
        spinetrace.track(*input_files, project=project_path)
    spinetrace.track(*input_files, project=tmp_path / "new.spinetrace")
    np.testing.assert_array_equal(Result(open_project(tmp_path / "new.spinetrace")[0]).labels, tracked_result.labels)


SAVE_LOOP_SCRIPT = """
import itertools, pathlib, sys
from spinetrace.project import edits
from spinetrace.io.projects import ProjectSnapshot, open_project
path = pathlib.Path(sys.argv[1])
project, source = open_project(path)
for count in itertools.count():
    edits.set_exclusion(project, 1, str(count))
    ProjectSnapshot.from_project(project, source).write_file(path)
    print(count, flush=True)
"""


@pytest.mark.parametrize("delay", [0.003, 0.011, 0.037])
def test_kill_during_save_leaves_the_last_complete_save(project_path, delay):
    with subprocess.Popen([sys.executable, "-c", SAVE_LOOP_SCRIPT, project_path], stdout=subprocess.PIPE) as process:
        first_line = process.stdout.readline()
        time.sleep(delay)
        process.kill()
        last_count = int((first_line + process.stdout.read()).split()[-1])
    assert int(open_project(project_path)[0].state.exclusions[1]) in (last_count, last_count + 1)
