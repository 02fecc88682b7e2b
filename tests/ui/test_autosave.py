"""Concurrent writers of one project file preserve every edit."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from spinetrace.io.projects import open_project
from spinetrace.project import edits
from spinetrace.ui.autosave import Autosave, read_digest
from spinetrace.ui.background import BackgroundExecutor


@pytest.fixture
def open_and_exclude(qtbot):
    """Open a project as a window does, exclude one spine, and return the autosave."""

    def open_writer(path, spine):
        file_digest = read_digest(path)
        project, source = open_project(path)
        autosave = Autosave(project, source, path, file_digest, "cell", BackgroundExecutor(print), print)
        edits.set_exclusion(project, spine, "axon")
        return autosave

    return open_writer


def get_exclusions(directory):
    return sorted(list(open_project(path)[0].state.exclusions) for path in directory.rglob("*.spinetrace"))


def test_simultaneous_saves_keep_every_edit(open_and_exclude, project_path, tmp_path):
    autosaves = [open_and_exclude(project_path, spine) for spine in (1, 2, 3, 4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(Autosave.flush, autosaves))
    assert get_exclusions(tmp_path) == [[1], [2], [3], [4]]
    assert not list(tmp_path.rglob("*.lock"))


def test_conflict_is_detected_despite_equal_timestamps(open_and_exclude, project_path, tmp_path):
    first_writer, second_writer = (open_and_exclude(project_path, spine) for spine in (1, 2))
    status = project_path.stat()
    first_writer.flush()
    os.utime(project_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    second_writer.flush()
    assert get_exclusions(tmp_path) == [[1], [2]]


def test_save_as_keeps_a_recovery_file_that_another_window_edited(
    open_and_exclude, project_path, recovery_directory, tmp_path
):
    recovery_directory.mkdir()
    path = project_path.rename(recovery_directory / project_path.name)
    first_writer, second_writer = (open_and_exclude(path, spine) for spine in (1, 2))
    first_writer.flush()
    second_writer.save_as(tmp_path / "named.spinetrace")
    assert get_exclusions(tmp_path) == [[1], [2]]
