"""Compiles napari's drawing code in the background, and shows a notice during first-run compilation."""

import threading
import time
from functools import cache

import numpy as np
from napari.layers import Shapes
from qtpy.QtCore import QTimer
from qtpy.QtWidgets import QLabel

from spinetrace.io.kernels import is_compilation_finished

_NOTICE_DELAY_MS = 3000  # loading cached kernels takes less time, and needs no notice


class CompilingNotice(QLabel):
    """Label that is visible while compilation takes longer than `_NOTICE_DELAY_MS`."""

    def __init__(self) -> None:
        super().__init__("The first run compiles in the background, for about half a minute. You can go on.")
        self.setWordWrap(True)
        self.setStyleSheet("color: #e8833a")
        self.hide()
        _start_shapes_warm_up()
        self._timer = QTimer(self)
        self._timer.timeout.connect(self._update_visibility)
        self._timer.start(_NOTICE_DELAY_MS)

    def _update_visibility(self) -> None:
        self.setVisible(is_compiling())
        if self.isHidden():
            self._timer.stop()


def is_compiling() -> bool:
    """Return whether the tracker's kernels or napari's drawing code are still compiling."""
    return _start_shapes_warm_up().is_alive()


@cache
def _start_shapes_warm_up() -> threading.Thread:
    """Start the warm-up thread once per process, and return it."""
    # Create the layer on this thread: the first layer loads pint's unit registry, which is not thread-safe.
    thread = threading.Thread(
        target=_compile_shape_triangulation, args=[Shapes(ndim=2)], name="spinetrace-warm-up", daemon=True
    )
    thread.start()
    return thread


def _compile_shape_triangulation(layer: Shapes) -> None:
    """Add dummy shapes to `layer`. Otherwise napari compiles on the GUI thread during the user's first outline."""
    while not is_compilation_finished():  # numba compiles under a global lock, and the tracker has priority
        time.sleep(0.1)
    concave_polygon = np.array([[0, 0], [0, 9], [4, 4], [9, 9], [9, 0]], float)
    layer.add([concave_polygon, concave_polygon[:3], concave_polygon], shape_type=["polygon", "polygon", "path"])
