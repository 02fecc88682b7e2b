"""Form in which the user confirms the axes, the channel and the calibration of the image."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from qtpy.QtWidgets import QComboBox, QFormLayout, QLineEdit, QSpinBox

from spinetrace.core.image.metadata import Metadata
from spinetrace.core.messages import join_messages
from spinetrace.io.times import FrameTimes, make_even_times, read_times
from spinetrace.ui.image_layers import LayerSource
from spinetrace.ui.pages.page import TABLE_SUFFIXES, Action, MessageLabel, Page
from spinetrace.ui.workspace import Workspace

_SECONDS_BY_UNIT = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}


class ReadingForm(Page):
    """Displays and edits how the open image is read. Guessed values are marked "(check)".

    Parameters
    ----------
    workspace : Workspace
        Supplies the image and the project.
    """

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.stage_position_box = self.create_combo_box("Which of the file's positions, scenes or series to work on.")
        self.axes_field = QLineEdit()
        self.channel_box = QSpinBox()
        self.axes_field.setToolTip("The order of the axes: T time, Z slices, C channels, Y rows, X columns.")
        self.channel_box.setToolTip("The channel with the cell-fill fluorescence, counted from 0.")
        self.pixel_width_box = self.create_length_box(
            "The width of a pixel. Every size depends on it.", "unknown: type it"
        )
        self.pixel_height_box = self.create_length_box("The height of a pixel, if it is not square.", "the same")
        self.z_step_box = self.create_length_box("The distance between slices.", "unknown: type it")
        choose_times = self.make_file_chooser("Times", TABLE_SUFFIXES, self.load_times)
        self.times_button = self.create_button(
            "", "Load a table of frame, and seconds, minutes, hours, days or dates.", choose_times
        )
        self.frame_interval_field = QLineEdit()
        self.frame_interval_field.setToolTip(
            "The time from one frame to the next. For uneven times, load them instead."
        )
        controls_by_name = {
            "stage_position": (self.stage_position_box, self._apply_stage_position),
            "axes": (self.axes_field, self._apply_axes_and_channel),
            "channel": (self.channel_box, self._apply_axes_and_channel),
            "pixel_size": (self.pixel_width_box, self._apply_pixel_size),
            "pixel_height": (self.pixel_height_box, self._apply_pixel_size),
            "z_step": (self.z_step_box, lambda: workspace.document.calibrate(z_step=self.z_step_box.value())),
            "frame_interval": (self.frame_interval_field, self._apply_frame_interval),
        }
        self._form = QFormLayout()
        self._is_updating = False
        self._labels = {name: MessageLabel() for name in (*controls_by_name, "times")}
        for name, (control, action) in controls_by_name.items():
            self._form.addRow(self._labels[name], control)
            if isinstance(control, QLineEdit):
                control.editingFinished.connect(self._make_edit_slot(action))
            elif isinstance(control, QComboBox):
                control.currentIndexChanged.connect(self._make_edit_slot(action))
            else:
                control.setKeyboardTracking(False)  # type: ignore[attr-defined]
                control.valueChanged.connect(self._make_edit_slot(action))  # type: ignore[attr-defined]
        self._form.addRow(self._labels["times"], self.times_button)
        self.main_layout.setContentsMargins(0, 0, 0, 0)
        self.main_layout.addLayout(self._form)
        self.summary_label = self.add_label()
        workspace.document.opened.connect(self._update_fields)
        self._update_fields()

    def load_times(self, path: Path) -> None:
        """Calibrate the acquisition times from a file.

        Parameters
        ----------
        path : Path
            Table with the time or the date of each frame.
        """
        self._set_times(read_times(path))

    def _apply_frame_interval(self) -> None:
        layer_source = self.workspace.display.layer_source
        text = self.frame_interval_field.text().strip()
        if layer_source and text and self.frame_interval_field.isModified():
            self._set_times(FrameTimes(make_even_times(text, len(layer_source.image.frames))))

    def _set_times(self, times: FrameTimes) -> None:
        layer_source = self.workspace.display.layer_source
        project = self.document.project
        image_metadata = layer_source.image.metadata if layer_source else Metadata()
        metadata = project.series.metadata if project else image_metadata
        self.document.calibrate(
            times=times.seconds, metadata=metadata.merge_overrides(Metadata(start_time=times.start_time))
        )
        if (project := self.document.project) and (experiment := project.state.experiment):
            self.notifier.show_status(
                f"Moved the stimulus to {experiment.stimulus:g} min. Its time windows are under Plots."
            )

    def _make_edit_slot(self, action: Action) -> Action:
        """Return a slot that runs `action` and then updates the fields. It ignores programmatic changes."""

        def run_action() -> None:
            if not self._is_updating:
                try:
                    action()
                finally:
                    self._update_fields()

        return self.notifier.make_slot(run_action)

    def _apply_axes_and_channel(self) -> None:
        layer_source = self.workspace.display.layer_source
        axes = self.axes_field.text().strip().upper()
        if layer_source and (axes, self.channel_box.value()) != (
            layer_source.image.description.axes,
            layer_source.channel or 0,
        ):
            self._restart_project(layer_source.reload_image(axes, self.channel_box.value() if "C" in axes else None))

    def _apply_stage_position(self) -> None:
        """Open the selected stage position. Its axes are inferred again, because positions can differ in them."""
        source = self.workspace.display.image_source
        assert source
        new_source = LayerSource.from_file_with_defaults(
            replace(source, axes=None, stage_position=self.stage_position_box.currentIndex())
        )
        self._restart_project(new_source.select_channel(source.channel))

    def _restart_project(self, new_source: LayerSource) -> None:
        """Start an empty project on `new_source`, after confirmation if the current one has seeds."""
        workspace = self.workspace
        project = self.document.project
        self._is_updating = True  # the dialog takes focus, and `editingFinished` would open it again
        question = "Start again with this reading? The work so far is kept under Unsaved work, or in its project."
        if project and project.state.seeds and not self.ask_confirmation("Read again", question, "Start again"):
            return
        workspace.loader.open_image(new_source)
        if project and project.series.pixel_sizes and not new_source.image.pixel_size:
            workspace.document.calibrate(pixel_size=project.series.pixel_sizes)

    def _apply_pixel_size(self) -> None:
        width = self.pixel_width_box.value()
        self.document.calibrate(pixel_size=(self.pixel_height_box.value() or width, width) if width else None)

    def _update_fields(self) -> None:
        """Display the current reading options and calibration, and a summary of the image."""
        layer_source = self.workspace.display.layer_source
        project = self.document.project
        guessed_fields = {"stage_position"}
        if layer_source:
            guessed_fields.update(layer_source.image.description.guessed_fields)
            if layer_source.image.other_channels:
                guessed_fields.add("channel")
        if "times" in guessed_fields:
            guessed_fields.add("frame_interval")
        for name, label in self._labels.items():
            label.setText(name.replace("_", " ").capitalize() + " (check)" * (name in guessed_fields))
            label.setStyleSheet("color: #e8833a" * (name in guessed_fields))
        self.setEnabled(layer_source is not None)
        stage_positions = layer_source.image.description.stage_positions if layer_source else ()
        self._form.setRowVisible(self.stage_position_box, bool(stage_positions))
        if layer_source is None:
            self.summary_label.setText("Open a time series.")
            return
        self._is_updating = True
        image = layer_source.image
        pixel_sizes = project.series.pixel_sizes if project else image.pixel_size
        z_step = project.series.given_z_step if project else image.z_step
        times = project.series.times if project else image.times
        pixel_height, pixel_width = np.broadcast_to(pixel_sizes or 0, 2)
        frame_count, *z_shape, row_count, column_count = image.frames.shape
        self.stage_position_box.clear()
        self.stage_position_box.addItems([f"{index} {name}" for index, name in enumerate(stage_positions)])
        self.stage_position_box.setCurrentIndex(image.description.stage_position or 0)
        self.axes_field.setText(image.description.axes)
        self.channel_box.setMaximum(len(image.other_channels))
        self.channel_box.setValue(layer_source.channel or 0)
        self.pixel_width_box.setValue(pixel_width)
        self.pixel_height_box.setValue(pixel_height * (pixel_height != pixel_width))
        self.z_step_box.setValue(z_step or 0)
        self._form.setRowVisible(self.channel_box, bool(image.other_channels))
        self._form.setRowVisible(self.z_step_box, bool(z_shape))
        intervals_seconds = np.diff([] if times is None else times)
        is_even = len(intervals_seconds) and np.allclose(intervals_seconds, intervals_seconds[0], rtol=0.05)
        self.frame_interval_field.setText(_format_duration(intervals_seconds.mean(), 1) if is_even else "")
        self.frame_interval_field.setPlaceholderText(
            "uneven" if len(intervals_seconds) else "type it: 30 s, 2 min or 4 d"
        )
        self.times_button.setText(
            "unknown: load…" if times is None else f"over {_format_duration(times[-1] - times[0], 2)}"
        )
        slices_text = f"{z_shape[0]} slices of " if z_shape else ""
        field_of_view_text = (
            f": {row_count * pixel_height:.1f} × {column_count * pixel_width:.1f} µm" if pixel_width else ""
        )
        instructions = [] if project else [f"Type the {self.document.missing_calibration or 'right sizes'} to go on."]
        if project and z_shape and not z_step:
            instructions = ["This project took the z step as 1 µm. Type the true one."]
        if times is None and frame_count > 1:
            instructions.append("With no times, the frames are tracked as one imaging session.")
        size_text = f"{frame_count} frames of {slices_text}{row_count} × {column_count} pixels{field_of_view_text}."
        self.summary_label.setText(join_messages([size_text, *image.description.notes, *instructions]))
        self._is_updating = False


def _format_duration(seconds: float, min_unit_count: int) -> str:
    """Format `seconds` in the largest unit in which the value is at least `min_unit_count`."""
    unit = next(
        (unit for unit, unit_seconds in _SECONDS_BY_UNIT.items() if seconds >= min_unit_count * unit_seconds), "seconds"
    )
    number = f"{seconds / _SECONDS_BY_UNIT[unit]:.4g}"
    return f"{number} {unit[:-1] if number == '1' else unit}"
