"""The timed steps of each feature in each interface, for features.py.

Each generator yields the name of a feature and a function to time. The code between two yields is untimed
preparation.
"""

import subprocess
import sys
from functools import partial

import napari
from napari.utils.notifications import notification_manager
from qtpy.QtCore import QEventLoop, QTimer

import spinetrace
from spinetrace.analysis.results import Result
from spinetrace.io.exports import export_result, plan_export
from spinetrace.io.images import ImageSource, open_image
from spinetrace.io.priors import load_builtin_prior, read_prior
from spinetrace.io.projects import ProjectSnapshot, open_project
from spinetrace.project import edits
from spinetrace.project.project import Project
from spinetrace.ui.app import show_dock
from spinetrace.ui.compiling import is_compiling

_REPORT_OUTPUTS = ("report", "tables", "xlsx")
_SPINE, _FRAME = 2, 2  # the segmentation that is corrected


def iterate_python_steps(files):
    """Yield the steps of the Python interface on `files`, an `InputFiles`."""
    track = spinetrace.track
    yield "Open", lambda: open_image(ImageSource(files.plane_series)).frames.read_plane(0, 0)
    yield "Train", partial(spinetrace.train, files.spine_masks)
    yield "Train, other objects", partial(spinetrace.train, files.hand_masks, objects="generic", out=files.prior)
    yield "Detect and track", partial(track, files.plane_series)
    results = []
    yield "Track", lambda: results.append(track(files.plane_series, files.seeds))
    yield "Track, 8 slices", partial(track, files.stack_series, files.seeds)
    yield "Track, days apart", partial(track, files.plane_series, files.seeds, times=files.times)
    yield "Track, another object", partial(track, files.hand_series, files.hand_seeds, prior=files.prior)
    project = Project(results[0].series, spinetrace.Settings(), load_builtin_prior(), results[0].state.copy())
    mask = project.state.segmentations[_SPINE, _FRAME].mask
    yield "Correct", lambda: (edits.redraw_masks(project, {(_SPINE, _FRAME): mask}), project.run_pending_jobs())
    yield "Undo", lambda: (project.undo(), project.run_pending_jobs())
    yield (
        "Save",
        lambda: ProjectSnapshot.from_project(project, ImageSource(files.plane_series)).write_file(files.project),
    )
    yield "Reopen", partial(open_project, files.project)
    yield "Export", lambda: export_result(Result(project), plan_export(files.output_directory, [], []))
    yield (
        "Report and tables",
        lambda: export_result(Result(project), plan_export(files.output_directory, _REPORT_OUTPUTS, [])),
    )
    for name in ("Batch", "Update a study"):
        yield name, lambda: _require(not spinetrace.batch(files.sheet, files.directory / "study", workers=1).failures)


def iterate_command_steps(files):
    """Yield the steps of the command, which saves and exports only as part of `track`."""

    def make_command(*arguments):
        command_line = [sys.executable, "-m", "spinetrace", *map(str, arguments)]
        return partial(subprocess.run, command_line, check=True, capture_output=True)

    def make_track_command(image, *options):
        return make_command("track", image, *options, "--out", files.output_directory)

    seeds = "--seeds", files.seeds
    yield "Open", make_command("info", files.plane_series)
    yield "Train", make_command("train", files.spine_masks, "--out", files.directory / "spines.spineprior")
    yield "Train, other objects", make_command("train", files.hand_masks, "--objects", "generic", "--out", files.prior)
    yield "Detect and track", make_track_command(files.plane_series)
    yield "Track", make_track_command(files.plane_series, *seeds)
    yield "Track, 8 slices", make_track_command(files.stack_series, *seeds)
    yield "Track, days apart", make_track_command(files.plane_series, *seeds, "--times", files.times)
    yield (
        "Track, another object",
        make_track_command(files.hand_series, "--seeds", files.hand_seeds, "--prior", files.prior),
    )
    yield "Report and tables", make_track_command(files.plane_series, *seeds, "--also", ",".join(_REPORT_OUTPUTS))
    for name in ("Batch", "Update a study"):
        yield name, make_command("batch", files.sheet, "--out", files.directory / "command-study", "--workers", 1)


class WindowBenchmark:
    """Drives the real dock. A step ends when its background work has finished and been drawn."""

    def __init__(self):
        self.viewer = napari.Viewer()
        self.viewer.window.resize(1366, 730)
        self.dock = show_dock(self.viewer)
        self.workspace = self.dock.workspace
        self._errors = []
        notification_manager.notification_ready.connect(self._record_error)
        _wait_while(is_compiling)

    def warm_up(self, files):
        """Draw each type of layer once, which compiles its shaders."""
        self._open_series(files.plane_series, files.seeds)
        self._make_step(self.dock.track_page.track_button.click)()

    def close(self):
        """Close the workspace and the viewer."""
        self.workspace.close()
        self.viewer.close()

    def iterate_steps(self, files):
        """Yield the steps of the window. Requires the prior and the study that `iterate_python_steps` writes."""
        dock = self.dock
        workspace = self.workspace
        make_step = self._make_step
        track_page = dock.track_page
        export_page = dock.export_page
        yield "Open", make_step(partial(dock.open_file, files.plane_series))
        dock.show_page(dock.prior_page)
        for name, objects, masks in (
            ("Train", "spine", files.spine_masks),
            ("Train, other objects", "generic", files.hand_masks),
        ):
            dock.prior_page.object_kind_box.setCurrentText(objects)
            yield name, make_step(partial(dock.prior_page.add_files, [masks]), dock.prior_page.train_button.click)
            self._open_series(files.plane_series)
        yield "Detect and track", make_step(dock.find_page.detect_spines, track_page.track_button.click)
        self._open_series(files.stack_series, files.seeds)
        yield "Track, 8 slices", make_step(track_page.track_button.click)
        self._open_series(files.plane_series, files.seeds)
        make_step(partial(dock.image_page.reading_form.load_times, files.times))()
        yield "Track, days apart", make_step(track_page.track_button.click)
        self._open_series(files.hand_series, files.hand_seeds, files.prior)
        yield "Track, another object", make_step(track_page.track_button.click)
        self._open_series(files.plane_series, files.seeds)
        yield "Track", make_step(track_page.track_button.click)
        make_step(partial(dock.show_page, dock.review_page), partial(dock.review_page.show_spine, _SPINE, _FRAME))()
        segmentation = workspace.document.project.state.segmentations[_SPINE, _FRAME]
        labels = dock.layers.labels.layer
        yield (
            "Correct",
            make_step(partial(labels.paint, (_FRAME, segmentation.position.y_px, segmentation.mask.right), _SPINE)),
        )
        _require(workspace.document.project.state.segmentations[_SPINE, _FRAME].source == "drawn")
        yield "Undo", make_step(dock.undo_button.click)
        yield "Save", make_step(partial(export_page.save_project, files.project))
        yield "Reopen", make_step(partial(dock.open_file, files.project))
        for name, kinds in (("Export", ()), ("Report and tables", _REPORT_OUTPUTS)):
            for kind, box in export_page.output_checkboxes.items():
                box.setChecked(kind in kinds)
            yield name, make_step(partial(export_page.export_results, files.directory / name))
        make_step(partial(dock.study_page.open_study, files.directory / "study"))()
        yield "Update a study", make_step(dock.study_page.update_button.click)

    def _record_error(self, notification):
        """Record an error notification. The window does not raise, so a failed step would appear fast."""
        if notification.severity == "error":
            self._errors.append(notification.message)

    def _open_series(self, image, seeds=None, prior=None):
        self.dock.open_file(image)
        self.workspace.document.configure(prior=read_prior(prior) if prior else load_builtin_prior(), masks=())
        if seeds:
            self.dock.find_page.load_seeds(seeds)
        self._make_step(partial(self.dock.show_page, self.dock.track_page))()

    def _make_step(self, *actions):
        def run_actions():
            for action in actions:
                action()
                _wait_while(lambda: self.workspace.background.is_busy)
            _require(not self._errors, self._errors)

        return run_actions


def _wait_while(is_busy):
    """Run the event loop until `is_busy` is False twice in a row: one action can queue the next."""
    loop = QEventLoop()
    timer = QTimer()
    busy_history = [True]

    def poll_busy():
        busy_history.append(is_busy())
        if not any(busy_history[-2:]):
            loop.quit()

    timer.timeout.connect(poll_busy)
    timer.start(5)
    loop.exec()
    timer.stop()


def _require(condition, detail=""):
    if not condition:
        raise RuntimeError(f"A timed step failed. {detail}")
