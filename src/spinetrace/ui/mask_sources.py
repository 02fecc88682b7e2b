"""Sources of training masks: files, layers, drawing, and corrected outlines."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from napari.layers import Labels, Shapes
from qtpy.QtWidgets import QComboBox, QDoubleSpinBox

from spinetrace.core.errors import InputError
from spinetrace.core.image.series import Series
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.priors.masks import CropOrigin, TrainingMask
from spinetrace.core.training.appearance import attach_images
from spinetrace.io.training_images import TrainingImages
from spinetrace.io.training_masks import MASK_SUFFIXES, read_masks
from spinetrace.project.training_mask_extraction import (
    extract_checked_masks,
    extract_label_masks,
    extract_masks_with_images,
    rasterize_polygon_masks,
)
from spinetrace.ui.image_layers import get_layer_array, read_layer_calibration
from spinetrace.ui.layer_transforms import transform_points_to_image
from spinetrace.ui.pages.page import Action, Page

MaskReader = Callable[[], list[TrainingMask]]
"""Reads training masks. It is called in a worker thread."""


class MaskSources:
    """Actions that add training masks. Spine masks that lie on the open image are paired with its pixels.

    Parameters
    ----------
    page : Page
        Supplies the workspace, the layers and the file dialogs.
    object_kind_box : QComboBox
        Selects the kind of object that the masks represent.
    pixel_size_box : QDoubleSpinBox
        Pixel size of the masks, in µm. 0 means unspecified.
    add_masks : Callable[[MaskReader], None]
        Called with a `MaskReader` for each batch of masks.
    """

    def __init__(
        self,
        page: Page,
        object_kind_box: QComboBox,
        pixel_size_box: QDoubleSpinBox,
        add_masks: Callable[[MaskReader], None],
    ) -> None:
        self._page = page
        self._workspace = page.workspace
        self._add_masks = add_masks
        self._object_kind_box = object_kind_box
        self._pixel_size_box = pixel_size_box

    def get_menu_entries(self) -> dict[str, Action]:
        """Return the action of each menu entry by its text, including one for each of the user's layers."""

        def add_paths(*paths: Path) -> None:
            self.add_files(list(paths))

        def choose_images(path: Path) -> None:
            title = "The folder of their images, with the same file names"
            self._page.make_file_chooser(title, (), partial(self.add_files, [path]))()

        make_chooser = self._page.make_file_chooser
        layers = self._page.layers.get_user_layers(Labels, Shapes)
        return {
            "Draw on the image": self._start_drawing,
            "From outlines that I accepted or drew": lambda: self._add_masks(self.make_corrections_reader()),
            **{f"From the layer {layer.name}": partial(self._add_layer_masks, layer) for layer in layers},
            "From a folder, with their images…": make_chooser("A folder of masks", (), choose_images),
            "From files or zips…": make_chooser("Masks", MASK_SUFFIXES, add_paths, allow_multiple=True),
            "From a folder…": make_chooser("A folder of masks. Sub-folders are classes.", (), add_paths),
        }

    def add_files(self, paths: list[Path], image_directory: Path | None = None) -> None:
        """Add masks from files.

        Parameters
        ----------
        paths : list[Path]
            Mask files, zip archives or directories.
        image_directory : Path | None
            Directory of the corresponding images, matched by file name.

        Raises
        ------
        InputError
            If `image_directory` is given and the objects are not spines.
        """
        pixel_size = self._pixel_size_box.value() or None
        object_kind = self._object_kind_box.currentText()
        if image_directory and object_kind != "spine":
            raise InputError(f"Images adapt the network for spines, and Objects is {object_kind}. Add the masks alone.")

        def read_training_masks() -> list[TrainingMask]:
            images = TrainingImages(image_directory, paths, pixel_size) if image_directory else None
            return read_masks(paths, pixel_size, object_kind, images)

        self._add_masks(read_training_masks)

    def make_corrections_reader(self) -> MaskReader:
        """Return a reader of the outlines that the user has accepted or drawn, from a snapshot of the project."""
        project = self._workspace.document.require_project()
        return partial(extract_checked_masks, project.state.copy(), project.series, self._require_single_object_kind())

    def _start_drawing(self) -> None:
        self._page.layers.sketch.start_drawing("add_polygon_lasso", self._add_drawn_mask)
        self._workspace.notifier.show_status(
            "Each line dragged around a spine now adds a training mask. Esc ends drawing."
        )

    def _add_drawn_mask(self, _: Array, mask: Patch | None) -> None:
        if mask:
            origins = [CropOrigin(None, mask.top, mask.left, self._workspace.navigation.z)]
            pixel_size_um = self._get_image_pixel_size()
            object_kind = self._require_single_object_kind()
            self._add_masks_on_image(
                lambda: [TrainingMask("drawn", [mask.values], pixel_size_um, None, object_kind, origins=origins)]
            )

    def _add_layer_masks(self, layer: Any) -> None:
        """Add the polygons of a shapes layer, or the labels of a labels layer."""
        image_layer = self._workspace.display.layer
        series = self._get_spine_series()
        if isinstance(layer, Shapes):
            has_frames = (
                image_layer is not None and layer.ndim == image_layer.ndim > 2 and bool(series and len(series) > 1)
            )
            shapes = [
                (
                    shape_type,
                    points[:, -2:]
                    if image_layer is None
                    else transform_points_to_image(points[:, -2:], layer, image_layer),
                    round(transform_points_to_image(points, layer, image_layer)[0, 0]) if has_frames else None,
                )
                for shape_type, points in zip(layer.shape_type, layer.data, strict=True)
            ]
            pixel_size_um = self._pixel_size_box.value() or self._get_image_pixel_size()
            self._add_masks_on_image(
                partial(rasterize_polygon_masks, shapes, layer.name, pixel_size_um, self._require_single_object_kind())
            )
            return
        labels = get_layer_array(layer)
        layer_pixel_size = read_layer_calibration(layer).get("pixel_size")
        if series and labels.shape == series.source_shape:
            self._add_masks(partial(extract_masks_with_images, labels, layer.name, series))
            return
        pixel_size_um = self._pixel_size_box.value() or (
            math.sqrt(math.prod(layer_pixel_size)) if layer_pixel_size else self._get_image_pixel_size()
        )
        read_training_masks = partial(
            extract_label_masks, labels, layer.name, pixel_size_um, self._object_kind_box.currentText()
        )
        if series and labels.shape == series.plane_shape:
            self._add_masks_on_image(lambda: [_replace_origin_frame(mask, None) for mask in read_training_masks()])
        else:
            self._add_masks(read_training_masks)

    def _add_masks_on_image(self, read_training_masks: MaskReader) -> None:
        """Add masks that lie on the open image. A mask without a frame index is assigned the displayed frame."""
        series = self._get_spine_series()
        frame = self._workspace.navigation.frame
        if series is None:
            self._add_masks(read_training_masks)
            return

        def read_with_images() -> list[TrainingMask]:
            masks = [
                _replace_origin_frame(mask, frame) if mask.origins[0].frame is None else mask
                for mask in read_training_masks()
            ]
            return attach_images(masks, series)

        self._add_masks(read_with_images)

    def _get_spine_series(self) -> Series | None:
        """Return the open series if both the project and the masks are of spines, and otherwise None."""
        project = self._workspace.document.project
        is_usable = project and project.object_kind.is_spine and self._object_kind_box.currentText() == "spine"
        return project.series if project and is_usable else None

    def _get_image_pixel_size(self) -> float | None:
        pixel_size_um = self._workspace.document.project.series.pixel_size if self._workspace.document.project else None
        if pixel_size_um is None and self._object_kind_box.currentText() == "spine":
            raise InputError("Masks of spines need a pixel size. Set it on the Open tab.")
        return pixel_size_um

    def _require_single_object_kind(self) -> str:
        if self._object_kind_box.currentText() == "group":
            raise InputError("A group needs label images or a labels layer, with a value for each object.")
        return self._object_kind_box.currentText()


def _replace_origin_frame(mask: TrainingMask, frame: int | None) -> TrainingMask:
    return replace(mask, origins=[origin._replace(frame=frame) for origin in mask.origins])
