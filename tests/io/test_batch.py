import json
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import dask
import numpy as np
import openpyxl
import pandas as pd
import psutil
import pytest
import tifffile
from click.testing import CliRunner
from distributed import Client, LocalCluster

import spinetrace
from spinetrace.io.atomic import compute_file_digest, hold_file_lock
from spinetrace.io.projects import ProjectSnapshot, open_project
from spinetrace.project import edits
from spinetrace.study.cluster import run_tasks
from spinetrace.study.command import batch
from spinetrace.study.manifest import Manifest
from spinetrace.study.row_directory import RowDirectory
from spinetrace.study.running import refresh_study
from spinetrace.study.sheet import read_rows
from spinetrace.study.summaries import compute_summaries

HEADER = "name,image,seeds,Random-Seed,stimulus,stimulated,animal,genotype,volume\n"
ROWS = [
    "a,série 1.tif,seeds.csv,1,3,1,007,+/-,NA\n",
    "b,série 1.tif,seeds.csv,2,3,1,007,+/-,=1+1\n",
    "c,série 1.tif,seeds.csv,3,3,1,8,-/-,\n",
]


@pytest.fixture
def sheet_path(input_files):
    path = input_files[0].with_name("sheet.csv")
    path.write_text(HEADER + "".join(ROWS), "utf-8")
    return path


@pytest.fixture(scope="module")
def cluster():
    scheduler_options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": scheduler_options}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        LocalCluster(n_workers=1, threads_per_worker=1, **options) as local_cluster,
        Client(local_cluster, set_as_default=False) as client,
    ):
        yield client


def run_tasks_in_thread(tasks, *_):
    """Stand in for `run_tasks`, to avoid the start-up time of a worker process."""
    with ThreadPoolExecutor(1) as pool:
        yield from ((name, pool.submit(task).exception()) for name, task in tasks.items())


@pytest.fixture
def in_process_workers(monkeypatch):
    monkeypatch.setattr("spinetrace.study.running.run_tasks", run_tasks_in_thread)


def read_csv_bytes(output_directory):
    return {path.name: path.read_bytes() for path in output_directory.glob("*.csv")}


def test_local_workers_open_no_port_and_survive_a_worker_crash():
    def assert_no_connection():
        assert not psutil.Process().net_connections("inet")

    initial_connections = psutil.Process().net_connections("inet")
    tasks = {"slow": partial(time.sleep, 1), "bad": partial(os._exit, 1), "good": assert_no_connection}
    errors = {}
    for name, error in run_tasks(tasks, 2, None):
        errors[name] = error
        connections = psutil.Process().net_connections("inet")
        ports = {connection.laddr for connection in connections if connection.status == "LISTEN"}
        assert ports <= {connection.laddr for connection in initial_connections}
    assert errors["slow"] is None
    assert errors["good"] is None
    assert "memory" in str(errors["bad"])


def test_killed_worker_or_batch_gives_the_same_tables(sheet_path, cluster, tmp_path):
    (pid,) = cluster.run(os.getpid).values()

    def kill_worker(completed_count, _):
        if completed_count == 1:
            psutil.Process(pid).kill()

    study = spinetrace.batch(sheet_path, tmp_path / "first", scheduler=cluster.scheduler.address, progress=kill_worker)
    assert not study.failures
    assert study.tables["measurements"].volume.notna().all()
    assert pid not in cluster.run(os.getpid).values()

    output_directory = tmp_path / "second"
    script = tmp_path / "no_main_guard.py"
    script.write_text(
        f"import spinetrace\nspinetrace.batch({str(sheet_path)!r}, {str(output_directory)!r}, workers=1)", "utf-8"
    )
    with subprocess.Popen([sys.executable, script]) as process:
        while not (label_paths := list(output_directory.glob("*/labels.tif"))):
            assert process.poll() is None
            time.sleep(0.02)
        workers = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert all(worker.status() == "zombie" for worker in psutil.wait_procs(workers, timeout=10)[1])
    project_path = label_paths[0].with_name("project.spinetrace")
    modification_time = project_path.stat().st_mtime_ns
    assert not read_csv_bytes(output_directory)
    label_paths[0].unlink()  # so that this row is exported from its project
    spinetrace.batch(sheet_path, output_directory, scheduler=cluster.scheduler.address)
    assert project_path.stat().st_mtime_ns == modification_time
    assert label_paths[0].exists()
    assert read_csv_bytes(output_directory) == read_csv_bytes(tmp_path / "first")


def test_batch_reports_invalid_rows_and_keeps_corrections_when_options_change(sheet_path, cluster, tmp_path, caplog):
    output_directory = tmp_path / "out"
    invoke_batch = partial(
        CliRunner().invoke,
        batch,
        [str(sheet_path), f"--out={output_directory}", f"--scheduler={cluster.scheduler.address}"],
    )
    sheet_path.write_text(HEADER + "x,gone.tif\ny,série 1.tif,,many\n" + "".join(ROWS[:2]), "utf-8")
    result = invoke_batch()
    assert result.exit_code == 1
    assert "Line 2 (x, gone.tif)" in result.stderr
    assert "Line 3 (y, série 1.tif): many in the column random_seed is not valid" in result.stderr
    assert "yours is named sheet_volume" in caplog.text
    table = pd.read_csv(output_directory / "measurements.csv", dtype=str, keep_default_na=False)
    assert table[["animal", "genotype", "sheet_volume"]].drop_duplicates().to_numpy().tolist() == [
        ["007", "+/-", "NA"],
        ["007", "+/-", "'=1+1"],
    ]
    last_row = list(openpyxl.load_workbook(output_directory / "measurements.xlsx")["measurements"].rows)[-1]
    assert [(cell.value, cell.data_type) for cell in last_row[-3:]] == [("007", "s"), ("+/-", "s"), ("=1+1", "s")]

    project_paths = [output_directory / name / "project.spinetrace" for name in "ab"]
    project, source = open_project(project_paths[0])
    edits.set_exclusion(project, 2, "axon")
    edits.mark_frames(project, 3, [7], "absent")
    ProjectSnapshot.from_project(project, source).write_file(project_paths[0])
    original_contents = [path.read_bytes() for path in project_paths]
    sheet_path.write_text(HEADER + (ROWS[1] + ROWS[0]).replace("csv,", "csv,9"), "utf-8")
    assert invoke_batch().exit_code == 0
    assert [
        path.read_bytes() == original_bytes
        for path, original_bytes in zip(project_paths, original_contents, strict=True)
    ] == [True, False]
    assert "Line 3 (a, série 1.tif): Its options or inputs have changed" in caplog.text
    table = pd.read_csv(output_directory / "measurements.csv")
    assert set(table[table.excluded == "axon"].series) == {"a"}
    assert pd.read_csv(output_directory / "a/measurements.csv").set_index(["spine", "frame"]).state[3, 7] == "absent"


def test_warnings_name_their_row(sheet_path, cluster, tmp_path, make_z_stacks, small_series, caplog):
    stack = make_z_stacks(small_series.frames[:2], [3, 3], 6).astype(np.float32)
    tifffile.imwrite(tmp_path / "z.tif", stack, imagej=True, metadata={"axes": "TZYX", "unit": "um"})
    sheet_path.write_text("image,seeds,Pixel size (µm)\nz.tif,seeds.csv,0.08", "utf-8")
    spinetrace.batch(sheet_path, tmp_path / "out", scheduler=cluster.scheduler.address)
    assert "Line 2 (z.tif): z.tif has no z step" in caplog.text


def test_row_that_crashes_its_worker_is_reported(cluster):
    errors = dict(
        run_tasks({"bad": partial(os._exit, 1), "good": partial(time.sleep, 0)}, None, cluster.scheduler.address)
    )
    assert errors["good"] is None
    assert "memory" in str(errors["bad"])


@pytest.fixture(scope="module")
def study_snapshot(tmp_path_factory, small_series):
    """Run a study of two rows once, and return its directory and the path of a copy of that directory.

    Row "b" has a separate image and is marked as reviewed.
    """
    directory = tmp_path_factory.mktemp("study")
    calibration = {"imagej": True, "resolution": (12.5, 12.5), "metadata": {"axes": "TYX", "unit": "um"}}
    for name in ("série 1.tif", "b.tif"):
        tifffile.imwrite(directory / name, small_series.frames, **calibration)
    small_series.seeds.round().to_csv(directory / "seeds.csv", index=False)
    sheet_text = "name,image,seeds,method,also\na,série 1.tif,seeds.csv,static,\nb,b.tif,seeds.csv,static,rois"
    (directory / "sheet.csv").write_text(sheet_text, "utf-8")
    (directory / "out").mkdir()
    (directory / "out/change.csv").write_text("user,data")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("spinetrace.study.running.run_tasks", run_tasks_in_thread)
        assert not spinetrace.batch(directory / "sheet.csv", directory / "out").failures
    assert (directory / "out/change.csv").read_text() == "user,data"
    RowDirectory(directory / "out/b").mark_reviewed()
    return directory, shutil.copytree(directory, tmp_path_factory.mktemp("snapshot") / "study")


@pytest.fixture
def study_directory(study_snapshot, in_process_workers):
    """The directory of the finished study, restored at its original path because the records may hold that path."""
    directory, snapshot_directory = study_snapshot
    shutil.rmtree(directory)
    return shutil.copytree(snapshot_directory, directory)


@pytest.fixture
def study_sheet(study_directory):
    return study_directory / "sheet.csv"


@pytest.fixture
def study_output(study_directory):
    return study_directory / "out"


def test_rows_keep_their_tables_while_an_input_is_missing(study_sheet, study_output, study_directory):
    original_tables = read_csv_bytes(study_output)
    study_sheet.write_text(study_sheet.read_text("utf-8").replace("static,rois", "temporal,rois"), "utf-8")
    for missing_name, failed_rows in (("b.tif", "b"), ("seeds.csv", "ab")):
        (study_directory / missing_name).rename(study_directory / f"renamed-{missing_name}")
        failures = spinetrace.batch(study_sheet, study_output).failures
        assert list(failures) == list(failed_rows)
        assert "stay in the tables" in failures["b"]
        assert read_csv_bytes(study_output) == original_tables
    (study_output / "b/labels.tif").unlink()
    assert list(refresh_study(study_output).failures) == ["b"]
    assert read_csv_bytes(study_output) == original_tables


def test_row_is_tracked_again_only_if_pixels_change(study_sheet, study_output, study_directory, small_series, caplog):
    row = RowDirectory(study_output / "b")
    image = study_directory / "b.tif"
    write_image = partial(
        tifffile.imwrite, image, imagej=True, resolution=(12.5, 12.5), metadata={"axes": "TYX", "unit": "um"}
    )
    project, source = open_project(study_output / "a/project.spinetrace")
    edits.set_exclusion(project, 2, "axon")
    ProjectSnapshot.from_project(project, source).write_file(study_output / "a/project.spinetrace")
    original_bytes = row.project.read_bytes()
    os.utime(study_directory / "série 1.tif", (1e9, 1e9))
    write_image(small_series.frames, compression="zlib")
    assert not spinetrace.batch(study_sheet, study_output).failures
    assert row.project.read_bytes() == original_bytes
    assert row.review_mark.exists()
    assert "have changed" not in caplog.text
    write_image(small_series.frames + 1)
    assert not spinetrace.batch(study_sheet, study_output).failures
    assert row.project.read_bytes() != original_bytes
    assert not row.review_mark.exists()


def test_corrected_project_follows_its_image(study_sheet, study_output, study_directory, small_series):
    project_path = study_output / "b/project.spinetrace"
    project, source = open_project(project_path)
    edits.set_exclusion(project, 2, "axon")
    ProjectSnapshot.from_project(project, source).write_file(project_path)
    metadata = {"axes": "TYX", "unit": "um"}

    def find_corrected_image(*rows):
        study_sheet.write_text(
            "\n".join(["name,image,seeds,method", *(f"{row},seeds.csv,static" for row in rows)]), "utf-8"
        )
        study = spinetrace.batch(study_sheet, study_output)
        assert not study.failures
        return set(study.tables["measurements"].query("excluded == 'axon'").image)

    tifffile.imwrite(
        study_directory / "new.tif", small_series.frames[:3], imagej=True, resolution=(12.5, 12.5), metadata=metadata
    )
    assert find_corrected_image("b,new.tif") == set()
    assert find_corrected_image("b,new.tif", "c,b.tif") == {"b.tif"}
    (study_directory / "b.tif").rename(study_directory / "moved.tif")
    (study_directory / "new.tif").rename(study_directory / "b.tif")
    (study_output / "b/labels.tif").unlink()  # so that the project must be opened
    assert find_corrected_image("b,b.tif", "c,moved.tif") == {"moved.tif"}


def test_row_with_an_edited_output_is_not_modified(study_sheet, study_output):
    (study_output / "b/RoiSet.zip").write_text("edited in Fiji")
    original_contents = {path: path.read_bytes() for path in (study_output / "b").iterdir()}
    study_sheet.write_text(study_sheet.read_text("utf-8").replace("static,rois", "temporal,rois"), "utf-8")
    assert "RoiSet.zip was changed" in spinetrace.batch(study_sheet, study_output).failures["b"]
    assert {path: path.read_bytes() for path in (study_output / "b").iterdir()} == original_contents


def test_outputs_without_digests_are_moved_to_a_backup(study_sheet, study_output):
    for record_path in study_output.rglob(".spinetrace.json"):
        record_path.unlink()
    for state_path in study_output.glob("*/.state.json"):
        state = json.loads(state_path.read_text())
        state.pop("contents", None)
        state_path.write_text(json.dumps(state))
    original_tables = read_csv_bytes(study_output)
    project_bytes = (study_output / "b/project.spinetrace").read_bytes()
    study_sheet.write_text(study_sheet.read_text("utf-8").replace("static,\n", "temporal,\n"), "utf-8")
    assert not spinetrace.batch(study_sheet, study_output).failures
    (backup_directory,) = study_output.glob("earlier *")
    assert read_csv_bytes(backup_directory) == original_tables
    assert len(list(study_output.glob("a/earlier */labels.tif"))) == 1
    assert (study_output / "b/project.spinetrace").read_bytes() == project_bytes


def test_legacy_photometry_is_measured_again_and_never_pooled(study_sheet, study_output, caplog):
    data_directory = Path(__file__).parent.parent / "data"
    project_path = study_output / "b/project.spinetrace"
    (study_output / "change.csv").unlink()
    shutil.copy(data_directory / "format-2.spinetrace", project_path)
    state = json.loads((study_output / "b/.state.json").read_text())
    del state["photometry"]
    (study_output / "b/.state.json").write_text(json.dumps(state | {"exported": compute_file_digest(project_path)}))
    study = spinetrace.batch(study_sheet, study_output)
    assert study.series == ["a"]
    assert "left out until it can be measured again" in study.failures["b"]

    shutil.copy(data_directory / "format-2.tif", study_output / "b")
    table = spinetrace.batch(study_sheet, study_output).tables["measurements"]
    legacy_table = pd.read_csv(data_directory / "format-2-measurements.csv")
    current_table = table[table.series == "b"].reset_index()
    assert set(table.photometry.dropna()) == {2}
    assert "An earlier photometry had measured b." in caplog.text
    assert current_table.edited.dropna().to_dict() == legacy_table.edited.dropna().to_dict() != {}
    assert current_table.volume.notna().any()
    assert not np.allclose(current_table.volume, legacy_table.volume, equal_nan=True)
    assert project_path.read_bytes() == (data_directory / "format-2.spinetrace").read_bytes()


def test_series_without_spines_is_not_a_failure(sheet_path, in_process_workers, tmp_path):
    tifffile.imwrite(tmp_path / "none.tif", np.random.default_rng(0).poisson(20, (3, 64, 64)).astype(np.uint16))
    rows = ["image,seeds,pixel size,axes,method", "none.tif,,0.1,TYX,static", "série 1.tif,seeds.csv,,,static"]
    for row_count in (1, 2):
        sheet_path.write_text("\n".join(rows[: row_count + 1]), "utf-8")
        study = spinetrace.batch(sheet_path, tmp_path / "out")
        assert len(study.series) == row_count
        assert study.failures == {}
        assert ("summary" in study.tables) == (row_count == 2)


@pytest.mark.parametrize(
    ("name", "text"), [("study.json", '{"unit": "µm"}'), ("study.json", "[1]"), ("summary.csv", "a,b")]
)
def test_batch_fails_early_instead_of_overwriting_a_user_file(sheet_path, tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8")
    original_paths = set(tmp_path.iterdir())
    with pytest.raises(spinetrace.InputError, match=name):
        spinetrace.batch(sheet_path, tmp_path)
    assert (tmp_path / name).read_text("utf-8") == text
    assert set(tmp_path.iterdir()) == original_paths


def test_batch_rejects_locked_directory_unknown_column_and_input_overwrite(sheet_path, tmp_path):
    with (
        hold_file_lock(tmp_path / "out/.lock", blocking=False),
        pytest.raises(spinetrace.InputError, match="Another batch"),
    ):
        spinetrace.batch(sheet_path, tmp_path / "out")
    with pytest.raises(spinetrace.InputError, match="no column litter"):
        spinetrace.batch(sheet_path, tmp_path / "out", by="litter")
    with pytest.raises(spinetrace.InputError, match="one of the inputs"):
        spinetrace.batch(sheet_path.rename(tmp_path / "summary.csv"), tmp_path)


def test_unresponsive_scheduler_is_an_error(sheet_path, tmp_path, monkeypatch):
    monkeypatch.setattr("spinetrace.study.cluster._CONNECT_SECONDS", 0.5)
    with socket.socket() as unresponsive_socket:
        unresponsive_socket.bind(("127.0.0.1", 0))
        with pytest.raises(spinetrace.InputError, match="No Dask scheduler"):
            spinetrace.batch(
                sheet_path, tmp_path / "out", scheduler=f"127.0.0.1:{unresponsive_socket.getsockname()[1]}"
            )


def test_row_directory_names_are_safe_and_stable(tmp_path):
    manifest = Manifest()
    sheet_path = tmp_path / "sheet.csv"

    def assign_names(*lines):
        sheet_path.write_text("\n".join(["image,channel,name", *lines]))
        manifest.assign_directories(read_rows(sheet_path), tmp_path)
        return manifest.series

    assert assign_names("m1/a.tif,0", "m2/A.tif,0", "b.tif,0,../..", "nul.tif") == ["a", "A-2", "series", "series-nul"]
    assert assign_names("m3/a.tif,0", "m2/A.tif,1", "m1/a.tif,1", "m1/a.tif,0") == ["a-3", "A-2", "a-4", "a"]


def test_summary_weights_animals_equally():
    spines = pd.DataFrame({"series": [*"aaaabcd"], "frame": 0, "volume": [1, 1, 1, 1, 3, 6, 10]})
    design = pd.DataFrame({"group": ["wt", "wt", "wt", "ko"], "unit": [*"1121"]}, index=[*"abcd"])
    summaries = compute_summaries({"measurements": spines}, design)
    assert summaries["summary"].set_index("group").loc["wt", ["mean", "sem", "n_units"]].tolist() == [4, 2, 2]
    assert summaries["summary-wide"][["ko", "wt"]].fillna(0).to_numpy().tolist() == [[10, 2], [0, 6]]


def test_batch_command_does_not_import_numpy():
    code = "import sys, spinetrace.study.command; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
