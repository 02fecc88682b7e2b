"""Protection of existing files, and the state of the output directory after a failure."""

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tifffile

import spinetrace
from spinetrace import InputError
from spinetrace.core.numerics import compiled
from spinetrace.io.exports import export_result, plan_export
from spinetrace.io.images import ImageSource, describe_image
from spinetrace.io.output_writer import Destination, OutputSet
from spinetrace.io.priors import BUILTIN_PRIOR_PATH, load_builtin_prior, read_prior, write_prior
from spinetrace.io.projects import ProjectSnapshot, open_project
from spinetrace.io.recovery import is_recovery_path, list_recovery_files, make_recovery_path
from spinetrace.project.project import Project

DATA_DIRECTORY = Path(__file__).parent.parent / "data"
LETTERS = OutputSet("letters", "abc")


def read_visible_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*") if path.is_file()}


def write_letters(directory, names, text):
    Destination(directory, LETTERS).write_files(dict.fromkeys(names, lambda path: path.write_text(text)))


@pytest.fixture
def output_directory(tracked_result, tmp_path):
    export_result(tracked_result, plan_export(tmp_path / "out", "tables, ROIs", []))
    return tmp_path / "out"


def replace_with_symlink(path):
    path.symlink_to(path.rename(path.parent.with_name(path.name)))


OUTPUT_MODIFIERS = {
    "was changed": lambda path: path.write_text("edited in Fiji"),
    "is a directory": lambda path: (path.unlink(), path.mkdir()),
    "is a link": replace_with_symlink,
    "is read-only": lambda path: path.chmod(0o444),
    "is one of the inputs": lambda path: os.link(path, path.parent.with_name("input")),
}


@pytest.mark.parametrize("reason", OUTPUT_MODIFIERS)
def test_protected_output_is_neither_replaced_nor_deleted(output_directory, tracked_result, reason, caplog):
    inputs = [output_directory.with_name("input")]
    paths = plan_export(output_directory, "rois", inputs)
    OUTPUT_MODIFIERS[reason](output_directory / "RoiSet.zip")
    original_files = read_visible_files(output_directory)
    for start_export in (
        lambda: plan_export(output_directory, "rois", inputs),
        lambda: export_result(tracked_result, paths),
    ):
        with pytest.raises(InputError, match=f"RoiSet.zip {reason}"):
            start_export()
    assert read_visible_files(output_directory) == original_files
    export_result(tracked_result, plan_export(output_directory, [], inputs))
    assert sorted(path.name for path in output_directory.glob("[!.]*")) == [
        "RoiSet.zip",
        "labels.tif",
        "measurements.csv",
    ]
    assert read_visible_files(output_directory).get("RoiSet.zip") == original_files.get("RoiSet.zip")
    assert "not part of this result: RoiSet.zip" in caplog.text


def test_export_keeps_user_files_and_saved_plots(tracked_result, tmp_path):
    for name in ("heads.tif", "change.csv", "mine.svg"):
        (tmp_path / name).write_text("mine")
    for _ in range(2):
        spinetrace.save_plot(tracked_result, "volume", tmp_path / "volume.svg")
    original_files = read_visible_files(tmp_path)
    for also, reason in (("heads", "not written by Spinetrace"), ("plots", "belongs to a saved plot")):
        with pytest.raises(InputError, match=reason):
            plan_export(tmp_path, also, [])
    with pytest.raises(InputError, match="not written by Spinetrace"):
        spinetrace.save_plot(tracked_result, "volume", tmp_path / "mine.svg")
    export_result(tracked_result, plan_export(tmp_path, "tables", []))
    assert original_files.items() <= read_visible_files(tmp_path).items()


def test_outputs_without_digests_are_moved_to_a_backup(output_directory, tracked_result):
    (output_directory / ".spinetrace.json").unlink()
    original_files = read_visible_files(output_directory)
    (output_directory / "notes.txt").write_text("mine")
    for _ in range(2):
        export_result(tracked_result, plan_export(output_directory, [], []))
    assert [read_visible_files(backup_directory) for backup_directory in output_directory.glob("earlier *")] == [
        original_files
    ]
    assert sorted(read_visible_files(output_directory)) == ["labels.tif", "measurements.csv", "notes.txt"]


@pytest.mark.parametrize("is_kill", [False, True])
def test_interruption_at_any_step_never_mixes_two_runs(tmp_path, monkeypatch, is_kill):
    """A copy of the directory at the failing step simulates the state after a kill."""
    original_replace = Path.replace
    original_files = dict.fromkeys("ab", b"old")
    replacement_files = dict.fromkeys("ac", b"new")
    for failing_step in itertools.count():
        directory = tmp_path / str(failing_step)
        snapshot_directory = tmp_path / f"killed-{failing_step}"
        step_counter = itertools.count()
        write_letters(directory, original_files, "old")

        def replace_or_fail(
            source,
            target,
            failing_step=failing_step,
            step_counter=step_counter,
            directory=directory,
            snapshot_directory=snapshot_directory,
        ):
            if next(step_counter) == failing_step:
                shutil.copytree(directory, snapshot_directory)
                raise PermissionError(13, "It is open in Excel")
            return original_replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", replace_or_fail)
            try:
                write_letters(directory, replacement_files, "new")
                break
            except InputError:
                resulting_directory = snapshot_directory if is_kill else directory
        assert read_visible_files(resulting_directory) == original_files or (
            is_kill and len(set(read_visible_files(resulting_directory).values())) <= 1
        )
        write_letters(resulting_directory, replacement_files, "new")
        assert read_visible_files(resulting_directory) == replacement_files
        assert list(resulting_directory.glob(".partial*")) == []
    assert failing_step > 4


def test_failed_export_leaves_no_project_and_no_directory(input_files, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("spinetrace.io.exports.write_overlay", raise_disk_full)
    original_paths = set(tmp_path.iterdir())
    with pytest.raises(InputError, match=r"overlay\.png: No space"):
        spinetrace.track(
            *input_files, method="static", out=tmp_path / "a/b", also="overlay", project=tmp_path / "p.spinetrace"
        )
    assert set(tmp_path.iterdir()) == original_paths


@pytest.mark.parametrize(
    ("directory", "project"),
    [
        ("out", "seeds.csv/p.spinetrace"),
        ("out", "out/Labels.TIF"),
        ("out/a", "out"),
        ("seeds.csv", "p"),
        ("a/" + "x" * 300, "p"),
    ],
    ids=lambda name: name[:24],
)
def test_unusable_output_path_is_rejected_before_tracking(input_files, tmp_path, directory, project):
    original_paths = set(tmp_path.iterdir())
    with pytest.raises(InputError):
        spinetrace.track(
            *input_files, out=tmp_path / directory, project=tmp_path / project, progress=lambda *_: pytest.fail("ran")
        )
    assert set(tmp_path.iterdir()) == original_paths


def test_prior_replaces_only_an_unmodified_prior(tmp_path, small_series):
    path = tmp_path / "lab.spineprior"
    shutil.copyfile(DATA_DIRECTORY / "format-2.spineprior", path)
    for _ in range(2):
        write_prior(load_builtin_prior(), path)
    assert [backup_path.read_bytes() for backup_path in tmp_path.glob("earlier */*")] == [
        (DATA_DIRECTORY / "format-2.spineprior").read_bytes()
    ]
    assert read_prior(path).component_count == 1
    for modified_bytes in (
        path.read_bytes() + b"a note",
        (DATA_DIRECTORY / "format-2.spinetrace").read_bytes(),
        b"mine",
    ):
        path.write_bytes(modified_bytes)
        with pytest.raises(InputError, match="would be overwritten"):
            spinetrace.train(small_series.labels, pixel_size=small_series.pixel_size, out=path)
        assert path.read_bytes() == modified_bytes
    with pytest.raises(InputError, match="one of the inputs"):
        spinetrace.train(small_series.labels, pixel_size=small_series.pixel_size, out=BUILTIN_PRIOR_PATH)


def test_project_is_saved_through_a_symlink_but_over_no_other_file(make_project, input_files, tmp_path):
    snapshot = ProjectSnapshot.from_project(make_project(), ImageSource(input_files[0]))
    link = tmp_path / "link.spinetrace"
    link.symlink_to(tmp_path / "deep/work.spinetrace")
    for _ in range(2):
        snapshot.write_file(link)
    assert link.is_symlink()
    assert open_project(link)[0].spines == [1, 2, 3, 4]
    with pytest.raises(InputError, match="not a project"):
        snapshot.write_file(input_files[1])


def test_recovery_falls_back_to_the_temporary_directory(make_project, input_files, tmp_path, monkeypatch):
    monkeypatch.setenv("SPINETRACE_RECOVERY", str(input_files[1] / "recovery"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    path = make_recovery_path("cell")
    ProjectSnapshot.from_project(make_project(), None).write_file(path)
    assert is_recovery_path(path)
    assert list_recovery_files() == [path]
    assert make_recovery_path("next").parent == path.parent


def test_label_images_store_the_frame_times(tracked_result, tmp_path):
    def export_and_read_times(times):
        project = Project(
            tracked_result.series.recalibrate(times=times),
            tracked_result.settings,
            tracked_result.prior,
            tracked_result.state,
        )
        export_result(spinetrace.Result(project), plan_export(tmp_path, "ome", []))
        return [describe_image(ImageSource(tmp_path / name)).times for name in ("labels.tif", "labels.ome.tif")]

    even_times = 60.0 * np.arange(8)
    np.testing.assert_allclose(
        export_and_read_times(even_times + 0.004 * (np.arange(8) % 3)), [even_times, even_times], atol=0.01
    )
    assert export_and_read_times(even_times**2) == [None, pytest.approx(even_times**2)]
    assert "finterval" not in tifffile.tiffcomment(tmp_path / "labels.tif")


KERNEL_SOURCES = {
    "callee": "@jit_nogil\ndef inner():\n    return 1",
    "caller": "from spinetrace.core.callee import inner\n@jit_nogil\ndef outer():\n    return inner()",
}
CALLER_SCRIPT = "from spinetrace.core.caller import outer; print(outer(), sum(outer.stats.cache_hits.values()))"


def test_kernel_cache_tracks_callees_and_is_optional(tmp_path):
    core = tmp_path / "spinetrace/core"
    shutil.copytree(Path(spinetrace.__file__).parent / "core", core, ignore=shutil.ignore_patterns("__pycache__"))
    (core.parent / "__init__.py").touch()
    for name, code in KERNEL_SOURCES.items():
        (core / f"{name}.py").write_text(f"from {compiled.__name__} import jit_nogil\n{code}")
    (tmp_path / "home").touch()  # root ignores permissions, so a file blocks the directory instead
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_CACHE", "XDG_"))}
    environment |= {"HOME": str(tmp_path / "home"), "PYTHONPATH": str(tmp_path)}

    def run_caller():
        return subprocess.check_output([sys.executable, "-B", "-c", CALLER_SCRIPT], env=environment, text=True).strip()

    assert run_caller() == "1 0"
    assert run_caller() == "1 1"
    (core / "callee.py").write_text((core / "callee.py").read_text().replace("return 1", "return 2"))
    assert run_caller() == "2 0"
    shutil.rmtree(core / "__pycache__")
    (core / "__pycache__").touch()
    assert run_caller() == "2 0"
