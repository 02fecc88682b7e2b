"""Form that reports the corrections of the raw data, turns them off, and excludes frames."""

from dataclasses import replace
from functools import partial

import numpy as np
from qtpy.QtWidgets import QCheckBox, QFormLayout, QLineEdit

from spinetrace.core.image.corrections.options import (
    CorrectionName,
    CorrectionOptions,
    format_frame_ranges,
    parse_omitted_frames,
)
from spinetrace.core.image.corrections.summary import CORRECTION_LABELS, describe_sizes, list_applicable_corrections
from spinetrace.core.image.series import Series
from spinetrace.project.project import Project
from spinetrace.project.validation import check_frame_not_omitted
from spinetrace.ui.background import create_single_shot_timer
from spinetrace.ui.pages.page import MessageLabel, Page
from spinetrace.ui.workspace import Workspace

_MAX_EXAMINED_VOXELS = 300_000_000  # when a series opens; the other frames are examined as they are tracked
_REFRESH_DELAY_MS = 300
_TOOLTIPS: dict[CorrectionName, str] = {
    "scan-offset": "Align the even and the odd lines of a bidirectional scan.",
    "repeat-motion": "Register the repeated frames of a slice before averaging, and leave out any lost to a breath.",
    "slice-motion": "Align each slice to its neighbours. The slope of a dendrite is kept.",
    "stimulation-light": "Treat the scan lines that uncaging or other light reached as missing data.",
    "padding": "Treat a constant region that another program left at the border as missing data.",
}


class CorrectionsForm(Page):
    """A check box for each correction, beside what was found, and a box for the frames to omit.

    Parameters
    ----------
    workspace : Workspace
        Supplies the project.
    """

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._examined_series: Series | None = None
        self._is_examining = False
        self._form = QFormLayout()
        self._heading = self.add_label("Raw data: corrected only where found")
        self.check_boxes = {name: QCheckBox(label) for name, label in CORRECTION_LABELS.items()}
        self.size_labels = {name: MessageLabel() for name in CORRECTION_LABELS}
        for name, check_box in self.check_boxes.items():
            check_box.setToolTip(_TOOLTIPS[name])
            check_box.clicked.connect(self.notifier.make_slot(partial(self._toggle_correction, name)))
            self._form.addRow(check_box, self.size_labels[name])
        self.omitted_frames_field = QLineEdit()
        self.omitted_frames_field.setPlaceholderText("none, or as in 3, 7-9")
        self.omitted_frames_field.setToolTip("Frames to exclude, counted from 0. Spines are unobservable in them.")
        self.omitted_frames_field.editingFinished.connect(self.notifier.make_slot(self._apply_omitted_frames))
        self._form.addRow("Omit frames", self.omitted_frames_field)
        self.main_layout.setContentsMargins(0, 0, 0, 0)
        self.main_layout.addLayout(self._form)
        self._refresh_timer = create_single_shot_timer(self, self._update_sizes)
        self.document.opened.connect(self._update_fields)
        self.document.changed.connect(self._schedule_refresh)
        self._update_fields()

    def _toggle_correction(self, name: CorrectionName) -> None:
        options = self.document.require_project().series.corrector.options
        self._apply_options(replace(options, skipped=options.skipped ^ {name}, is_legacy=False))

    def _apply_omitted_frames(self) -> None:
        if (project := self.document.project) and self.omitted_frames_field.isModified():
            text = self.omitted_frames_field.text()
            self._update_fields()  # which restores the field, in case `text` is rejected
            frames = parse_omitted_frames(text, len(project.series))
            self._apply_options(replace(project.series.corrector.options, omitted_frames=frames))

    def _apply_options(self, options: CorrectionOptions) -> None:
        """Replace the series' options, and track again any spines that were tracked."""
        project = self.document.require_project()
        if options != project.series.corrector.options:
            series = project.series.recalibrate(corrections=options)
            for spine, seed in project.state.seeds.items():
                check_frame_not_omitted(spine, seed.frame, series)
            self.document.calibrate(corrections=options)
            if any(segmentation.source != "drawn" for segmentation in project.state.segmentations.values()):
                self.document.apply_edit(Project.track_all_spines)

    def _update_fields(self) -> None:
        """Display the options of the open series, and start to examine its frames if it is new."""
        project = self.document.project
        self.setVisible(project is not None)
        if project is None:
            self._examined_series = None
            return
        series = project.series
        options = series.corrector.options
        applicable_names = list_applicable_corrections(series)
        self._heading.setVisible(bool(applicable_names))
        for name, check_box in self.check_boxes.items():
            check_box.setChecked(name not in options.skipped)
            self._form.setRowVisible(check_box, name in applicable_names)
        self._form.setRowVisible(self.omitted_frames_field, len(series) > 1)
        self.omitted_frames_field.setText(", ".join(format_frame_ranges(options.omitted_frames)))
        if series is not self._examined_series:
            self._examined_series = series
            self._is_examining = True
            self.workspace.background.submit(
                partial(self._examine_frames, series), on_finished=partial(self._finish_examining, series)
            )
        self._update_sizes()

    def _examine_frames(self, series: Series) -> None:
        """Estimate the corrections of evenly spaced frames. Runs in a worker thread, until the series is replaced."""
        frame_count = np.clip(_MAX_EXAMINED_VOXELS // np.prod(series.shape[1:]), 1, len(series))
        for index in np.linspace(0, len(series) - 1, frame_count).round().astype(int).tolist():
            if series is not self._examined_series or self.workspace.is_closed:
                return
            series.corrector.get_correction(index)

    def _finish_examining(self, series: Series) -> None:
        if series is self._examined_series and not self.workspace.is_closed:
            self._is_examining = False
            self._update_sizes()

    def _schedule_refresh(self) -> None:
        if not self._refresh_timer.isActive():
            self._refresh_timer.start(_REFRESH_DELAY_MS)

    def _update_sizes(self) -> None:
        """Display what was found so far, and the corrected image if it differs from the file."""
        if (project := self.document.project) is None or self.workspace.is_closed:
            return
        series = project.series
        corrector = series.corrector
        sizes = describe_sizes(series)
        examined_count = len(corrector.records.keys() | corrector.options.omitted_frames)
        default_text = "none found"
        if self._is_examining:
            default_text = "checking…"
        elif corrector.enabled_names and examined_count < len(series):
            default_text = f"none in {examined_count} of {len(series)} frames"
        for name, label in self.size_labels.items():
            label.setText("off" if name in corrector.options.skipped else sizes.get(name, default_text))
            label.setStyleSheet("color: #e8833a" * (name in sizes))
        self.layers.update_corrected_image()
