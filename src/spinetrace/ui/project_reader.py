"""The npe2 reader of project files. It needs no window."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import napari
from napari.layers import Image, Layer, Points

from spinetrace.io.projects import PROJECT_SUFFIX, ImageUnavailableError, open_project
from spinetrace.ui.image_layers import READER_TOKEN_KEY, LayerSource, get_layer_options
from spinetrace.ui.layers.factories import create_labels_layer


def get_reader(path: str | list[str]) -> Callable[[str], list[Layer]] | None:
    """Return `read_project` if `path` is one project file, and otherwise None."""
    return read_project if isinstance(path, str) and path.lower().endswith(PROJECT_SUFFIX) else None


def read_project(path: str) -> list[Layer]:
    """Return the image and the labels of a project, as layers.

    npe2 does not tell a reader which viewer called it. The layers therefore carry a token, and the viewer that
    receives them opens the project in its dock, in their place, on the next turn of the event loop.

    Parameters
    ----------
    path : str
        A project file.

    Raises
    ------
    InputError
        If the project cannot be read, or if its image is missing and there is no window to ask for it.
    """
    has_window = bool(_get_viewers())
    try:
        layers = _read_layers(Path(path))
    except ImageUnavailableError:
        if not has_window:
            raise
        layers = [Points(name=Path(path).stem)]
    if has_window:
        from qtpy.QtCore import QTimer  # a headless installation may have no Qt binding

        token = object()
        for layer in layers:
            layer.metadata[READER_TOKEN_KEY] = token
        QTimer.singleShot(0, partial(_open_in_dock, Path(path), token))
    return layers


def _get_viewers() -> list[Any]:
    return list(napari.Viewer._instances)  # napari has no public list of its viewers


def _read_layers(path: Path) -> list[Layer]:
    project, source = open_project(path)
    assert source
    series = project.series
    layer_source = LayerSource.from_file(source).with_calibration(
        pixel_size=series.pixel_sizes, z_step=series.given_z_step
    )
    image = Image(layer_source.image.frames, **get_layer_options(layer_source))
    return [image, create_labels_layer(project, image)]


def _open_in_dock(path: Path, token: object) -> None:
    from spinetrace.ui.app import show_dock

    for viewer in _get_viewers():
        if layers := [layer for layer in viewer.layers if layer.metadata.get(READER_TOKEN_KEY) is token]:
            dock = show_dock(viewer)
            for layer in layers:
                viewer.layers.remove(layer)
            dock.open_file(path)
