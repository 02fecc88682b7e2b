"""Makes the screenshots in docs/ from the sample, in the real window. Run it on a screen, or under xvfb-run."""

import os
import sys
import tempfile
import time
from pathlib import Path

import napari
import tifffile
from qtpy.QtCore import QEvent
from qtpy.QtWidgets import QApplication

import spinetrace
from spinetrace.core.image.position import Position
from spinetrace.core.image.segmentation import Seed
from spinetrace.datasets.series import Recipe, simulate
from spinetrace.io.sample import SAMPLE_BRANCHES, SAMPLE_IMAGE, SAMPLE_SEEDS, SAMPLE_STACK
from spinetrace.project import edits
from spinetrace.ui.app import show_dock

OUTPUT_DIRECTORY = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent.parent / "docs" / "pictures"
OUTPUT_DIRECTORY.mkdir(exist_ok=True)
temporary_directory = tempfile.TemporaryDirectory()
os.environ["SPINETRACE_RECOVERY"] = str(Path(temporary_directory.name) / "recovery")
viewer = napari.Viewer(title="Spinetrace")
dock = show_dock(viewer)
workspace = dock.workspace
viewer.window.resize(1366, 730)


def is_idle():
    """Return whether no background task is running."""
    return not workspace.background.is_busy


def wait_until(condition=is_idle, min_seconds=0.4):
    """Process Qt events until `condition()` holds, and for at least `min_seconds`."""
    end_time = time.time() + min_seconds
    while time.time() < end_time or not condition():
        QApplication.processEvents()
        QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
        time.sleep(0.005)


def save_screenshot(name, page, condition=lambda: True, min_seconds=0.15):
    """Show `page`, wait as `wait_until` does, and save the window as `name`.png."""
    dock.show_page(page)
    wait_until(condition, min_seconds)
    viewer.screenshot(str(OUTPUT_DIRECTORY / f"{name}.png"), canvas_only=False, flash=False)


raw_frames = tifffile.imread(SAMPLE_IMAGE)
raw_frames[:, 1::2, 5:] = raw_frames[:, 1::2, :-5]
raw_frames[0, 20:28] += 120
raw_path = Path(temporary_directory.name) / "raw.tif"
tifffile.imwrite(raw_path, raw_frames, imagej=True, resolution=(1 / 0.07,) * 2, metadata={"axes": "TYX", "unit": "um"})
wait_until()
dock.open_file(raw_path)
wait_until()
save_screenshot("corrections", dock.image_page)

dock.open_file(SAMPLE_IMAGE)
wait_until()
save_screenshot("image", dock.image_page)

dock.show_page(dock.track_page)
dock.find_page.load_seeds(SAMPLE_SEEDS)
workspace.navigation.select_spine(4)
dock.track_page.evolution_checkbox.setChecked(True)
particle_frames = []
workspace.runner.curves_evolved.connect(lambda frame, lines: particle_frames.append(frame) if len(lines) > 30 else None)
dock.track_page.track_spines()
wait_until(lambda: 6 in particle_frames)
save_screenshot("track", dock.track_page)
dock.track_page.evolution_checkbox.setChecked(False)
wait_until()

workspace.document.apply_edit(edits.accept_segmentations, 8, range(20))
wait_until()
workspace.navigation.select_spine(4)
workspace.navigation.show_frame(14)
wait_until()
save_screenshot("review", dock.review_page, is_idle, 1)
workspace.navigation.show_frame(6)
dock.analysis_page.stimulus_time_button.click()
dock.analysis_page.stimulated_spine_button.click()
wait_until()
dock.analysis_page.figure_button.click()
save_screenshot("analysis", dock.analysis_page, is_idle, 1)
save_screenshot("export", dock.export_page)

for spine in (3, 4, 5, 6, 9):
    workspace.document.apply_edit(edits.accept_segmentations, spine, [0, 1, 2])
source_menu = dock.prior_page.add_button.menu()
source_menu.aboutToShow.emit()
next(action for action in source_menu.actions() if "accepted" in action.text()).trigger()
wait_until()
dock.prior_page.train_prior()
wait_until()
viewer.theme = "light"
save_screenshot("prior", dock.prior_page)
viewer.theme = "dark"

dock.export_page.save_project(Path(temporary_directory.name) / "uncaging.spinetrace")
dock.open_file(SAMPLE_STACK)
dock.find_page.detect_spines()
wait_until()
dock.track_page.track_spines()
dock.show_page(dock.days_page)
wait_until(min_seconds=1)
line = max(workspace.document.project.series_model.get_centre_lines(0, 4), key=len)
dock.days_page.segment_form.add_segment(*(Seed(0, Position.from_yx(*line[index])) for index in (15, -15)))
wait_until(min_seconds=1)
scoring_form = dock.days_page.scoring_form
while not scoring_form.step.frame:
    scoring_form.accept_step()
    wait_until()
save_screenshot("days", dock.days_page, is_idle, 1)

dock.export_page.save_project(Path(temporary_directory.name) / "days.spinetrace")  # or a notice would cover the canvas
dock.open_file(SAMPLE_BRANCHES)
dock.find_page.detect_spines()
wait_until()
dock.track_page.track_spines()
dock.show_page(dock.dendrites_page)
wait_until(dock.dendrites_page.table.rowCount)
save_screenshot("dendrites", dock.dendrites_page, is_idle, 2)
dock.dendrites_page.colour_box.setCurrentText("class")
viewer.dims.ndisplay = 3
viewer.scene.camera.angles = 0, 10, 20
save_screenshot("dendrites-3d", dock.dendrites_page, is_idle, 1)
viewer.dims.ndisplay = 2

study_directory = Path(temporary_directory.name) / "study"
for index in range(8):
    group, growth = ("control", 2.4) if index < 4 else ("drug", 1.3)
    case = simulate(Recipe(frames=12, spines=7, steps={1: (3, growth + 0.1 * (index % 4))}, random_seed=index))
    animal_directory = study_directory / group / f"mouse{index + 1}"
    animal_directory.mkdir(parents=True)
    case.seeds.to_csv(animal_directory / "cell.csv", index=False)
    tifffile.imwrite(animal_directory / "cell.tif", case.frames, imagej=True, metadata={"axes": "TYX"})
sheet = spinetrace.new_sheet(study_directory).assign(
    pixel_size=case.pixel_size, frame_interval=150, stimulus=7.5, stimulated=1
)
sheet.assign(seeds=sheet.image.str.replace(".tif", ".csv")).to_csv(study_directory / "sheet.csv", index=False)
spinetrace.batch(study_directory / "sheet.csv", study_directory / "results")
dock.export_page.save_project(study_directory / "branches.spinetrace")  # or a notice would cover the screenshot
page = dock.study_page
page.open_study(study_directory / "results")
wait_until()
page.tabs.setCurrentWidget(page.groups_page)
page.groups_page.plot_box.setCurrentText("sustained")
save_screenshot("study", page, is_idle, 1)
workspace.close()
viewer.close()
