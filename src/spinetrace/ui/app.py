"""Starts napari with the dock."""

import gc
from pathlib import Path
from typing import Any

import napari
from qtpy.QtWidgets import QApplication

from spinetrace.core.errors import InputError
from spinetrace.io.sample import SAMPLE_IMAGE, SAMPLE_SEEDS
from spinetrace.ui.dock import SpinetraceDock

_DOCK_TITLE = "Track spines (Spinetrace)"  # as napari's Plugins menu names it, so that the menu finds this dock


def show_dock(viewer: Any) -> SpinetraceDock:
    """Show the Spinetrace dock, creating it if the viewer has none.

    Parameters
    ----------
    viewer : Any
        A napari viewer with a window.

    Returns
    -------
    SpinetraceDock
        The viewer's dock.
    """
    dock = viewer.window.dock_widgets.get(_DOCK_TITLE)
    if not isinstance(dock, SpinetraceDock):
        dock = SpinetraceDock(viewer)
        viewer.window.add_dock_widget(dock, name=_DOCK_TITLE)
    if dock_widget := dock.parentWidget():
        dock_widget.show()
    return dock


def run_application(path: Path | None, *, track_immediately: bool = False) -> None:
    """Open a napari window with the dock, and block until it is closed.

    Parameters
    ----------
    path : Path | None
        Image or project to open. None opens the sample image.
    track_immediately : bool
        Whether to load the sample's seeds and start tracking.

    Raises
    ------
    InputError
        If `path` does not exist.
    """
    if path and not path.exists():
        raise InputError(f"{path} is not there. Give the path of an image or a project.")
    dock = show_dock(napari.Viewer(title="Spinetrace"))
    if window := dock.window():
        window.showMaximized()
    QApplication.processEvents()  # the canvas needs its size before the image is fitted to it
    dock.open_file(path or SAMPLE_IMAGE)
    if track_immediately:
        dock.show_page(dock.track_page)
        dock.find_page.load_seeds(SAMPLE_SEEDS)
        dock.track_page.track_spines()
    gc.freeze()  # a full collection over all that napari has loaded would stall the window
    napari.run()
