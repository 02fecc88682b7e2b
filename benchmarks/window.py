"""Times clicks, tracking, corrections, the Days view and the dendrite tools in the real window.

Run it on a screen, or under xvfb-run. A stall is a gap between two passes of the event loop, less any time that
napari's `add_layer` took in it.
"""

import gc
import os
import tempfile
import time
from functools import partial
from unittest.mock import patch

import napari
from napari.components import ViewerModel
from qtpy.QtCore import QEventLoop, QTimer

import spinetrace
from spinetrace.core.image.position import Position
from spinetrace.core.image.segmentation import Seed
from spinetrace.datasets.series import Recipe, simulate
from spinetrace.io.sample import SAMPLE_BRANCHES, SAMPLE_STACK
from spinetrace.project import tree_edits
from spinetrace.ui.app import show_dock
from spinetrace.ui.compiling import is_compiling
from spinetrace.ui.dock import SpinetraceDock

IDLE_MS = 300  # longer than any widget's debounce interval


def time_action(name, action, dock: SpinetraceDock, is_result_shown=None):
    """Call `action`, and run the event loop until the background work has ended and been drawn.

    Print the seconds until `is_result_shown` is True, those until the work ended, and the longest stall.
    """
    loop = QEventLoop()
    timer = QTimer()
    start = previous_tick = last_busy_time = time.perf_counter()
    max_stall = layer_seconds = 0.0
    latency = None
    add_layer = ViewerModel.add_layer

    def add_layer_timed(viewer, layer):
        nonlocal layer_seconds
        layer_start = time.perf_counter()
        add_layer(viewer, layer)
        layer_seconds += time.perf_counter() - layer_start
        return layer

    def record_tick():
        nonlocal previous_tick, last_busy_time, max_stall, layer_seconds, latency
        now = time.perf_counter()
        max_stall = max(max_stall, now - previous_tick - layer_seconds)
        if previous_tick == start or dock.workspace.background.is_busy:
            last_busy_time = now
        previous_tick = now
        layer_seconds = 0.0
        if latency is None and is_result_shown and is_result_shown():
            latency = now - start
        if now - last_busy_time > IDLE_MS / 1000:
            loop.quit()

    timer.timeout.connect(record_tick)
    timer.start(2)
    with patch.object(ViewerModel, "add_layer", add_layer_timed):
        action()
        loop.exec()
    timer.stop()
    assert latency or not is_result_shown, f"{name} had no effect."
    shown = f"{latency:.2f}" if latency else ""
    print(f"| {name} | {shown} | {last_busy_time - start:.2f} | {max_stall:.2f} |", flush=True)


def measure_series(dock: SpinetraceDock, pixel_size):
    """Time clicks, tracking and brush strokes on 50 frames of `pixel_size` in µm."""
    case = simulate(Recipe(frames=50, height=20, width=20, spines=10, pixel_size=pixel_size))
    start = time.perf_counter()
    spinetrace.track(case.frames, case.seeds, pixel_size=pixel_size)
    print(f"| {case.frames.shape}: Track in Python | | {time.perf_counter() - start:.2f} | |")
    workspace = dock.workspace
    layers = dock.layers
    image = workspace.viewer.add_image(case.frames, scale=(1, pixel_size, pixel_size))
    time_action("Open", partial(workspace.loader.open_layer, image), dock)
    time_action("Show Find", partial(dock.show_page, dock.find_page), dock)
    time_action("Click heads", dock.find_page.start_adding_seeds, dock)
    segmentations = workspace.document.project.state.segmentations
    *first_points, last_point = [(0, seed.y, seed.x) for seed in case.seeds.itertuples()]
    for point in first_points:
        point_count = len(layers.preview.layer.data)
        time_action(
            "A click",
            partial(layers.seeds.layer.add, point),
            dock,
            lambda count=point_count: len(layers.preview.layer.data) > count,
        )
    dock.show_page(dock.track_page)
    time_action("Track", dock.track_page.track_spines, dock)
    workspace.navigation.show_frame(0)
    time_action("Click heads", dock.find_page.start_adding_seeds, dock)
    time_action(
        "A click after tracking", partial(layers.seeds.layer.add, last_point), dock, lambda: (10, 0) in segmentations
    )
    for spine in (2, 5, 8):
        time_action("Go to a spine", partial(dock.review_page.show_spine, spine, 25), dock)
        position = segmentations[spine, 25].position
        before = {frame: segmentations[spine, frame] for frame in (24, 26)}
        time_action(
            "A stroke, until the adjacent frames",
            partial(layers.labels.layer.paint, (25, position.y_px, position.x_px + 0.45 / pixel_size), spine),
            dock,
            lambda spine=spine, before=before: all(
                segmentations[spine, frame] is not previous for frame, previous in before.items()
            ),
        )
    time_action("Undo", workspace.document.undo, dock)
    time_action("Show Plots", partial(dock.show_page, dock.analysis_page), dock)


def track_sample(dock: SpinetraceDock, path):
    """Time opening, detection and tracking of a sample."""
    dock.show_page(dock.track_page)
    time_action(f"Open {path.name}", partial(dock.open_file, path), dock)
    time_action("Detect", dock.find_page.detect_spines, dock)
    time_action("Track", dock.track_page.track_spines, dock)


def measure_days(dock: SpinetraceDock):
    """Time guided scoring, and five keys of the Days view."""
    track_sample(dock, SAMPLE_STACK)
    page = dock.days_page
    time_action("Score the whole field", page.scoring_form.whole_field_button.click, dock)
    for _ in range(3):
        time_action("Accept a step", page.scoring_form.accept_button.click, dock)
    segmentations = dock.workspace.document.project.state.segmentations
    spine = next(
        spine for spine, _ in segmentations if all(segmentations[spine, day].state == "present" for day in range(3))
    )
    time_action("Go to a spine", partial(page.show_spine, spine, 2), dock)
    for key in ("U", "O", "P", "Del", "Ctrl+Z"):
        before = page.view_model.overview
        time_action(
            f"Days, {key}",
            page.panels.key_handlers[key],
            dock,
            lambda previous=before: page.view_model.overview is not previous,
        )


def measure_dendrites(dock: SpinetraceDock):
    """Time the deletion of a branch, its tracing from both ends, and the 3D view."""
    track_sample(dock, SAMPLE_BRANCHES)
    document = dock.workspace.document
    tree = tree_edits.get_tree(document.project)
    number, branch = list(tree.branches.items())[-1]
    ends = [Seed(0, Position(*point)) for point in tree.points_px[branch.node_indices[[0, -1]]].tolist()]
    time_action("Delete a branch", partial(document.apply_edit, tree_edits.delete_branch, number), dock)
    time_action("Add a branch", partial(document.apply_edit, tree_edits.add_branch, *ends), dock)
    for name in ("3D on", "3D off"):
        time_action(name, dock.dendrites_page.view_3d_checkbox.toggle, dock)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as recovery_directory:
        os.environ["SPINETRACE_RECOVERY"] = recovery_directory
        viewer = napari.Viewer()
        viewer.window.resize(1366, 730)
        dock = show_dock(viewer)
        while is_compiling():
            time.sleep(0.1)
        gc.freeze()  # as the spinetrace command does
        print("| Action | Shown, s | Finished, s | Longest stall, s |\n|---|---|---|---|")
        measure_series(dock, 0.05)
        measure_days(dock)
        measure_dendrites(dock)
        dock.workspace.close()
        viewer.close()
