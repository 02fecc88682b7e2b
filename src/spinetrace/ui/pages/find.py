"""The Find page, which places a seed on each spine by detection, by hand or from a file."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from napari.layers import Image, Labels
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QLabel, QSlider
from superqt.utils import signals_blocked

from spinetrace.core.detection.site_detections import FrameLine, SiteDetections
from spinetrace.core.image.segmentation import Seed
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch
from spinetrace.io.kernels import compile_kernels
from spinetrace.io.segmentation_import import read_initial_seeds
from spinetrace.io.tables import read_seeds
from spinetrace.project import edits
from spinetrace.project.proposals import apply_proposals
from spinetrace.project.seeding import parse_seed_table
from spinetrace.project.segmentation_import import create_mask_seed, extract_map_seeds
from spinetrace.ui.image_layers import get_layer_array
from spinetrace.ui.layer_transforms import resample_to_image
from spinetrace.ui.layers.seeds import get_slice_index
from spinetrace.ui.pages.page import TABLE_SUFFIXES, Action, Page
from spinetrace.ui.workspace import Workspace

_SENSITIVITY_STEP_COUNT = 20


class FindPage(Page):
    """Detects spines, and adds seeds from clicks, drawn outlines, files and layers.

    Parameters
    ----------
    workspace : Workspace
        The viewer's components.
    on_next : callable
        Is called when the user continues to tracking.
    load_marks : callable
        Receives the path of a table of manual marks.
    """

    def __init__(self, workspace: Workspace, on_next: Action, load_marks: Callable[[Path], None]) -> None:
        super().__init__(workspace)
        self._choose_marks = self.make_file_chooser("Marks", TABLE_SUFFIXES, load_marks)
        self._last_seed_key = (0, 0, 0)
        """The frame, slice and spine of the seed that Next seed selected last."""
        self._searched_lines: list[FrameLine | None] = []
        """The dendrites that have been searched, or None for the whole image. The slider repeats these searches."""
        self.detect_button = self.create_primary_button(
            "Detect spines", "Propose a seed on each, from all frames.", self.detect_spines
        )
        self.detect_along_dendrite_button = self.create_button(
            "Along one dendrite", "Drag along a dendrite, to detect only its spines.", self._start_dendrite_path
        )
        self.add_row(self.detect_button, self.detect_along_dendrite_button)
        self.sensitivity_slider = QSlider(Qt.Orientation.Horizontal)
        self.sensitivity_slider.setRange(0, _SENSITIVITY_STEP_COUNT)
        self.sensitivity_slider.setPageStep(2)
        self.sensitivity_slider.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.sensitivity_slider.setToolTip(
            "Sensitivity. Points that you added, moved, deleted or corrected stay as they are."
        )
        self.sensitivity_slider.valueChanged.connect(self.notifier.make_slot(self._on_sensitivity_changed))
        self.add_row(QLabel("Fewer"), self.sensitivity_slider, QLabel("More"))
        self.add_label("Or mark each spine once, in any frame where it is clear.")
        self.click_button = self.create_button(
            "Click heads", "Click the head of each spine in the image.", self.start_adding_seeds
        )
        self.outline_button = self.create_button(
            "Draw outlines",
            "Drag a rough line around each spine. It only initializes the outline.",
            self._start_outlining,
        )
        self.load_button = self.create_menu_button(
            "Load", "Seeds from a table, or from another tool's result.", self._get_load_entries
        )
        self.add_row(self.click_button, self.outline_button, self.load_button)
        self.main_layout.addSpacing(10)
        self.seed_count_label = self.add_label()
        self.next_seed_button = self.create_button(
            "Next seed", "Go to the frame and slice of the next seed, and select it.", self._select_next_seed
        )
        self.add_row(self.next_seed_button)
        self.main_layout.addSpacing(10)
        self.next_button = self.create_primary_button(
            "Next: track them", "Track every spine through all frames.", on_next
        )
        self.add_row(self.next_button)
        self.main_layout.addStretch()
        workspace.document.opened.connect(self._searched_lines.clear)
        for signal in (
            workspace.document.opened,
            workspace.document.changed,
            workspace.navigation.changed,
            workspace.runner.progressed,
        ):
            signal.connect(self._update_controls)
        self._update_controls()

    def start_adding_seeds(self) -> None:
        """Activate the tool with which each click adds a seed."""
        self.layers.show_results()
        self.layers.preview.start_previewing()
        self.layers.seeds.activate_tool("add")
        self._update_controls()
        self.notifier.show_status("Each click on a spine head now adds a seed. Ctrl-Z undoes it.")

    def load_seeds(self, path: Path) -> None:
        """Add the seeds of a file.

        Parameters
        ----------
        path : Path
            A table of positions, or a label image, probability map or ROI set. The displayed frame is the default for
            the last three.
        """
        series = self.document.require_project().series
        if path.suffix.lower() in TABLE_SUFFIXES:
            self._add_seeds(parse_seed_table(read_seeds(path, series.pixel_sizes, series.source_shape), series))
        else:
            self._add_seeds(read_initial_seeds(path, self.navigation.frame, series))

    def detect_spines(self, line: Array | None = None, _: Patch | None = None) -> None:
        """Detect spines in the background, and add a seed for each.

        Parameters
        ----------
        line : ndarray, (n, 2), optional
            A path along one dendrite in the displayed frame, as (y, x) in pixels. By default the whole image is
            searched.
        _ : Patch, optional
            The mask that the sketch layer passes with the path. It is ignored.
        """
        self.layers.watcher.reload_if_pixels_changed()
        self.document.require_project()
        frame_line = None if line is None else (self.navigation.frame, line)
        self._searched_lines.append(frame_line)
        self.notifier.show_status("Detecting spines…")
        self._propose_seeds()

    def _on_sensitivity_changed(self) -> None:
        workspace = self.workspace
        workspace.document.configure(
            settings=replace(
                workspace.document.settings, sensitivity=self.sensitivity_slider.value() / _SENSITIVITY_STEP_COUNT
            )
        )
        if self._searched_lines:
            self._propose_seeds()

    def _propose_seeds(self) -> None:
        """Run the detector in the background, and apply its proposals in every searched region."""
        workspace = self.workspace
        project = self.document.require_project()
        lines = list(self._searched_lines)

        def apply_detections(detections: SiteDetections) -> None:
            """Add the proposed seeds, unless another project has been opened meanwhile."""
            if workspace.document.project is project:
                spine_count = workspace.document.apply_edit(apply_proposals, detections, lines)
                self.layers.seeds.activate_tool("select")
                workspace.notifier.show_status(
                    f"Detected {spine_count} spines. Delete removes a selected point, and Click heads adds more."
                    if spine_count
                    else "Detected no spines. The pixel size or the channel may be wrong, or the sensitivity too low."
                )

        def report_progress(completed_count: int, frame_count: int) -> None:
            """Post the detector's progress from the worker thread to the status line."""
            workspace.background.post_to_gui_thread(
                partial(workspace.notifier.show_status, f"Detecting spines: frame {completed_count} of {frame_count}.")
            )

        def compute_detections() -> SiteDetections:
            """Run the detector on the worker thread, or return its cached result."""
            compile_kernels()
            return project.get_site_detections(report_progress)

        workspace.background.submit(compute_detections, apply_detections)

    def _select_next_seed(self) -> None:
        """Select the next seed in order of frame and slice, which minimizes the jumps of the view."""
        project = self.document.require_project()
        seeds = project.state.seeds
        seed_keys = sorted((seed.frame, get_slice_index(seed, project), spine) for spine, seed in seeds.items())
        self._last_seed_key = next((key for key in seed_keys if key > self._last_seed_key), seed_keys[0])
        spine = self._last_seed_key[-1]
        self.layers.seeds.select_seed(spine)
        self._update_controls()
        self.notifier.show_status(f"Selected the seed of spine {spine}. Delete removes it.")

    def _format_seed_count(self) -> str:
        """Return the number of seeds as text, with the numbers that are in other slices and frames."""
        project = self.document.project
        seeds = list(project.state.seeds.values()) if project else []
        frame = self.navigation.frame
        slice_indices = [
            get_slice_index(seed, self.document.require_project()) for seed in seeds if seed.frame == frame
        ]
        hidden_counts = {
            "in other slices": len(slice_indices) - slice_indices.count(self.navigation.z),
            "in other frames": len(seeds) - len(slice_indices),
        }
        text = f"{len(seeds)} spine{'' if len(seeds) == 1 else 's'} marked"
        if self.layers.seeds.is_visible and any(hidden_counts.values()):
            text += "".join(f", {count} {location}" for location, count in hidden_counts.items() if count)
            text += " (rings)"
        return f"{text}."

    def _start_outlining(self) -> None:
        self.layers.show_results()
        self.layers.preview.start_previewing()
        self.layers.sketch.start_drawing("add_polygon_lasso", self._add_outline_seed)
        self.notifier.show_status("Each rough line dragged around a spine now adds a seed.")

    def _add_outline_seed(self, _: Array, mask: Patch | None) -> None:
        if mask:
            z = self.navigation.z if self.document.require_project().series.is_stack else None
            self.navigation.select_spine(
                self.document.apply_edit(edits.add_spine, create_mask_seed(mask, self.navigation.frame, z))
            )

    def _add_seeds(self, seeds: dict[int, Seed]) -> None:
        self.document.apply_edit(edits.add_seeds, seeds)
        self.navigation.select_spine(self.navigation.selected_spine or min(seeds))

    def _start_dendrite_path(self) -> None:
        self.layers.sketch.start_drawing("add_path", self.detect_spines)
        self.notifier.show_status("Spines will be detected along the dendritic segment that you drag over.")

    def _get_load_entries(self) -> dict[str, Action]:
        """Return the entries of the Load menu: the file dialogs, and each of the user's layers."""
        choose_seed_file = self.make_file_chooser(
            "Seeds", (*TABLE_SUFFIXES, ".tif", ".png", ".zip", ".roi"), self.load_seeds
        )
        entries = {
            "From a table, label image, probability map or ROI set…": choose_seed_file,
            "Manual marks of every day, as the result…": self._choose_marks,
        }
        for layer in self.layers.get_user_layers(Labels, Image):
            if layer is not self.workspace.display.layer:
                entries[f"From the layer {layer.name}, for this frame"] = partial(self._add_layer_seeds, layer)
        return entries

    def _add_layer_seeds(self, layer: Any) -> None:
        """Add a seed in the displayed frame for each object of a label image or probability map."""
        series = self.document.require_project().series
        frame = self.navigation.frame
        values = get_layer_array(layer)
        if values.ndim == len(series.source_shape) and values.shape[0] == len(series):
            values = values[frame]
        values = resample_to_image(np.asarray(values), layer, self.workspace.display.layer, series.plane_shape)
        self._add_seeds(extract_map_seeds(values, frame, series))

    def _update_controls(self, *_: Any) -> None:
        workspace = self.workspace
        self.seed_count_label.setText(self._format_seed_count())
        with signals_blocked(self.sensitivity_slider):
            self.sensitivity_slider.setValue(round(workspace.document.settings.sensitivity * _SENSITIVITY_STEP_COUNT))
        self.next_seed_button.setEnabled(bool(workspace.document.project and workspace.document.project.state.seeds))
        self.next_button.setEnabled(self.next_seed_button.isEnabled() and not workspace.runner.is_tracking_all)
