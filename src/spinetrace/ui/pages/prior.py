"""The Prior page, which trains the shape prior and fine-tunes the detector on the user's own spines."""

import html
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from qtpy.QtCore import QSize, Qt
from qtpy.QtGui import QIcon, QImage, QPixmap
from qtpy.QtWidgets import QComboBox, QLabel, QListWidget, QListWidgetItem, QSpinBox

from spinetrace.core.detection.adaptation import Detector
from spinetrace.core.errors import InputError
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.priors.learning import TrainingResult
from spinetrace.core.priors.shapes import ShapePrior
from spinetrace.core.settings import OBJECT_KIND_NAMES, TrainingSettings
from spinetrace.core.training import train as training
from spinetrace.core.training.spines import AlignedMask, flip_alignment
from spinetrace.io.priors import PRIOR_SUFFIX, load_builtin_prior, read_prior, write_prior
from spinetrace.plotting.overlays import render_shape
from spinetrace.project.object_kinds import get_object_kind
from spinetrace.project.proposals import collect_fine_tuning_examples
from spinetrace.ui.comparison_view import ComparisonView
from spinetrace.ui.forms import create_collapsible, create_settings_form
from spinetrace.ui.mask_sources import MaskReader, MaskSources
from spinetrace.ui.pages.page import Page
from spinetrace.ui.wording import CONTROLS_BY_OPTION, format_for_window
from spinetrace.ui.workspace import Workspace

_SAMPLE_COUNT = 9  # shapes drawn from the prior for the preview
_MIN_THUMBNAIL_HEIGHT = 44  # rows of the shape grid; only a long spine extends beyond them


class PriorPage(Page):
    """Collects training masks, trains a prior on them, and loads and saves priors.

    Parameters
    ----------
    workspace : Workspace
        The viewer's components.
    """

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.add_label("Optional. Outline 5 to 20 spines as your laboratory does, then Train.")
        self.object_kind_box = QComboBox()
        self.object_kind_box.addItems(OBJECT_KIND_NAMES)
        self.object_kind_box.setToolTip(
            "What the masks show. generic: any object. group: the values 1 to n are coupled objects."
        )
        self.object_kind_box.currentTextChanged.connect(self._update_gallery)
        self.add_row(QLabel("Objects"), self.object_kind_box)
        self.mask_pixel_size_box = self.create_length_box(
            "The pixel size of mask files. By default, what the file says.", "from the file"
        )
        self._mask_sources = MaskSources(self, self.object_kind_box, self.mask_pixel_size_box, self._add_masks)
        self.add_button = self.create_menu_button(
            "Add masks", "Masks with their image teach appearance too.", self._mask_sources.get_menu_entries
        )
        self.add_row(self.add_button, QLabel("File pixels"), self.mask_pixel_size_box)
        self.gallery = QListWidget()
        self.gallery.setToolTip("The masks, turned head up. Untick one to leave it out; double-click to flip it.")
        self.gallery.setViewMode(QListWidget.ViewMode.IconMode)
        self.gallery.setMovement(QListWidget.Movement.Static)
        self.gallery.setResizeMode(QListWidget.ResizeMode.Adjust)
        self.gallery.setSelectionMode(QListWidget.SelectionMode.ExtendedSelection)
        self.gallery.setIconSize(QSize(40, 60))
        self.gallery.setUniformItemSizes(True)
        self.gallery.itemDoubleClicked.connect(self.notifier.make_slot(self.flip_selected_masks))
        self.gallery.itemChanged.connect(self._on_item_changed)
        self.gallery.setFixedHeight(90)
        self.main_layout.addWidget(self.gallery)
        self.blend_box = QSpinBox()
        self.blend_box.setToolTip("The built-in prior's weight. Auto: some with fewer than 30 masks, else none.")
        self.blend_box.setRange(-5, 95)
        self.blend_box.setSingleStep(5)
        self.blend_box.setValue(-5)
        self.blend_box.setSuffix(" %")
        self.blend_box.setSpecialValueText("auto")
        self.train_button = self.create_button(
            "Train", "Learn a prior from the ticked masks, and use it.", lambda: self.train_prior()
        )
        self.add_row(
            self.create_button(
                "Flip", "Put the head of the selected masks at the other end.", self.flip_selected_masks
            ),
            QLabel("Blend"),
            self.blend_box,
            self.train_button,
        )
        self.settings_form = create_settings_form(
            TrainingSettings, lambda *_: None, excluded_fields=("objects", "blend")
        )
        self.add_row(create_collapsible(self.settings_form, "How the prior is learned."))
        self.fine_tune_button = self.create_button(
            "Learn from my points",
            "Adapt the detector to the spines that are marked now. First add and delete points until they are right.",
            self.fine_tune_detector,
        )
        self.summary_label = self.add_label()
        self.comparison_view = ComparisonView()
        self.main_layout.addWidget(self.comparison_view, 2)
        self.add_row(QLabel("Detection"), self.fine_tune_button)
        self.samples_label = self.add_label()
        self.samples_label.setToolTip("Shapes drawn at random from the prior in use, class by class.")
        choose_prior_file = self.make_file_chooser(
            "Priors", [PRIOR_SUFFIX], lambda path: self._use_prior(read_prior(path))
        )
        self.add_row(
            self.create_button("Load…", "Use a prior from a file.", choose_prior_file),
            self.create_button(
                "Save…", "Save the prior in use, to share it or for the command line.", self._save_prior
            ),
            self.create_button(
                "Built-in", "Go back to the built-in prior.", lambda: self._use_prior(load_builtin_prior())
            ),
        )
        self.main_layout.addStretch()
        workspace.document.opened.connect(self._on_opened)
        self._on_opened()

    def add_files(self, paths: list[Path], image_directory: Path | None = None) -> None:
        """Read masks from files in the background, align them, and add them to the gallery.

        Parameters
        ----------
        paths : list of Path
            The mask files.
        image_directory : Path, optional
            Holds the images of the masks, from which the appearance is learned.
        """
        self._mask_sources.add_files(paths, image_directory)

    def learn_from_corrections(self, on_finished: Callable[[], None]) -> None:
        """Train on the drawn and accepted segmentations, together with the other ticked masks.

        Parameters
        ----------
        on_finished : callable
            Is called once the trained prior is in use.
        """
        self.object_kind_box.setCurrentText(self.document.prior.objects)
        self._add_masks(self._mask_sources.make_corrections_reader(), partial(self.train_prior, on_finished))

    def flip_selected_masks(self) -> None:
        """Exchange the head and the base of each selected mask. This applies only to spines."""
        if self.object_kind_box.currentText() != "spine":
            return
        for item in self.gallery.selectedItems():
            mask = flip_alignment(self.document.training_masks[self.gallery.row(item)][0], load_builtin_prior())
            self._store_mask(item, mask)
            item.setIcon(QIcon(_render_pixmap(mask.distances[0])))

    def train_prior(self, on_finished: Callable[[], None] | None = None) -> None:
        """Train a prior on the ticked masks in the background, and use it.

        Parameters
        ----------
        on_finished : callable, optional
            Is called once the trained prior is in use.
        """
        objects = self.object_kind_box.currentText()
        blend = None if self.blend_box.value() < 0 else self.blend_box.value() / 100
        masks = [
            aligned_mask
            for aligned_mask, is_used in self.document.training_masks
            if is_used and aligned_mask.mask.objects == objects
        ]
        settings = TrainingSettings.from_mapping({"objects": objects, "blend": blend, **self.settings_form.asdict()})
        self.notifier.show_status("Training…")
        self.workspace.background.submit(
            partial(training.train_prior, masks, load_builtin_prior(), settings),
            partial(self._on_prior_trained, on_finished),
        )

    def fine_tune_detector(self) -> None:
        """Fine-tune the detector on the project's current seeds in the background, and use it."""
        project = self.document.require_project()
        state = project.state.copy()

        def fit_detector() -> Detector:
            """Return the fine-tuned detector. This runs on the worker thread."""
            detections = project.get_site_detections()
            return detections.detector.add_examples(collect_fine_tuning_examples(state, detections))

        self.notifier.show_status("Learning from the points…")
        self.workspace.background.submit(fit_detector, self._on_detector_trained)

    def _on_detector_trained(self, detector: Detector) -> None:
        if get_object_kind(self.document.prior).is_spine:
            self._use_prior(replace(self.document.prior, detector=detector))
            self.notifier.show_status("Fine-tuned the detector. Saving the prior keeps it for other series.")

    def _add_masks(self, read_masks: MaskReader, on_finished: Callable[[], None] | None = None) -> None:
        """Read and align masks in the background, and add them to the training set."""

        def read_aligned_masks() -> list[AlignedMask]:
            """Read the masks, and align them to the built-in prior. This runs on the worker thread."""
            try:
                masks = read_masks()
            except InputError as error:  # the pixel size of masks has its own control
                raise InputError(
                    format_for_window(error, CONTROLS_BY_OPTION | {"pixel_size": "the File pixels box"})
                ) from error
            if not masks:
                raise InputError("There are no outlines there to learn from. Draw or accept some first.")
            return training.align_masks(masks, load_builtin_prior())

        self.notifier.show_status("Aligning the masks…")
        self.workspace.background.submit(read_aligned_masks, partial(self._on_masks_aligned, on_finished))

    def _on_masks_aligned(self, on_finished: Callable[[], None] | None, masks: list[AlignedMask]) -> None:
        """Store `masks`. They replace the earlier masks of the same spines, which may have been corrected since."""
        spines = {aligned_mask.mask.spine for aligned_mask in masks} - {None}
        remaining_entries = [entry for entry in self.document.training_masks if entry[0].mask.spine not in spines]
        self.document.configure(masks=(*remaining_entries, *((mask, True) for mask in masks)))
        mask_count = len(self.document.training_masks)
        self.notifier.show_status(f"Aligned the masks: {mask_count} are ready for Train. Spines should be head up.")
        self.gallery.clear()
        self._update_gallery()
        if on_finished:
            on_finished()

    def _update_gallery(self, *_: Any) -> None:
        """Add an item for each new mask, and hide the masks of other object kinds."""
        for mask, is_used in self.document.training_masks[self.gallery.count() :]:
            item = QListWidgetItem(QIcon(_render_pixmap(mask.distances[0])), "")
            source = "no image" if mask.mask.windows is None else "with its image"
            item.setToolTip(
                html.escape(f"{mask.mask.name}: {mask.class_name}, {len(mask.distances)} frame(s), {source}")
            )
            item.setCheckState(Qt.CheckState.Checked if is_used else Qt.CheckState.Unchecked)
            self.gallery.addItem(item)
        for row, (mask, _is_used) in enumerate(self.document.training_masks):
            self.gallery.setRowHidden(row, mask.mask.objects != self.object_kind_box.currentText())

    def _on_item_changed(self, item: QListWidgetItem) -> None:
        self._store_mask(item, self.document.training_masks[self.gallery.row(item)][0])

    def _store_mask(self, item: QListWidgetItem, mask: AlignedMask) -> None:
        """Store `mask` and the check state of `item` as the training mask of that item's row."""
        masks = list(self.document.training_masks)
        masks[self.gallery.row(item)] = mask, item.checkState() == Qt.CheckState.Checked
        self.document.configure(masks=tuple(masks))

    def _on_opened(self) -> None:
        self.gallery.clear()
        if masks := self.document.training_masks:
            self.object_kind_box.setCurrentText(masks[-1][0].mask.objects)
        self._update_gallery()
        self._show_prior()

    def _on_prior_trained(self, on_finished: Callable[[], None] | None, training_result: TrainingResult) -> None:
        detector = self.document.prior.detector
        if training_result.prior.detector and detector:  # training new shapes must not discard the fine-tuning
            training_result = replace(training_result, prior=replace(training_result.prior, detector=detector))
        self._use_prior(training_result.prior)
        self.summary_label.setText(training_result.summary())
        self.comparison_view.set_comparisons(training_result.comparisons)
        if on_finished:
            on_finished()

    def _save_prior(self) -> None:
        if path := self.ask_save_path("Save the prior", Path(f"spines{PRIOR_SUFFIX}")):
            write_prior(self.document.prior, path)
            self.notifier.show_status(f"Saved {path.name}.")

    def _use_prior(self, prior: ShapePrior) -> None:
        self.document.configure(prior=prior)
        self.notifier.show_status("The next run will use this prior.")
        self._show_prior()

    def _show_prior(self) -> None:
        """Describe the prior in use, and show shapes that are sampled from it."""
        prior = self.document.prior
        rng = np.random.default_rng(0)
        class_names = prior.class_names[:_SAMPLE_COUNT]
        prior_description = (
            "the built-in prior" if np.array_equal(prior.before, load_builtin_prior().before) else "a trained prior"
        )
        adaptation_summary = (
            f"{prior.segmenter.summarize()} {prior.detector.summarize_adaptation()}"
            if prior.detector and prior.segmenter
            else ""
        )
        self.comparison_view.set_comparisons(())
        self.summary_label.setText(
            f"In use: {prior_description}. Classes: {', '.join(prior.class_names)}. {adaptation_summary}".strip()
        )
        shapes = [
            shape for name in class_names for shape in prior.sample_shapes(name, _SAMPLE_COUNT // len(class_names), rng)
        ]
        height = max(len(shape) for shape in shapes)
        preview = _render_pixmap(
            np.hstack([np.pad(shape, ((0, height - len(shape)), (0, 0)), constant_values=9) for shape in shapes])
        )
        self.samples_label.setPixmap(
            preview.scaled(330, 54, Qt.AspectRatioMode.KeepAspectRatio, Qt.TransformationMode.SmoothTransformation)
        )


def _render_pixmap(signed_distances: Array) -> QPixmap:
    """Render a shape from its signed distance map, which is negative inside."""
    inside_rows = np.flatnonzero((signed_distances < 0).any(1))
    image = render_shape(signed_distances[: max(inside_rows.max(initial=0) + 3, _MIN_THUMBNAIL_HEIGHT)])
    return QPixmap.fromImage(QImage(image.tobytes(), *image.size, image.width, QImage.Format.Format_Grayscale8).copy())
