"""Deferred rendering of matplotlib figures. matplotlib is slow to import, so it is imported on first use."""

import io
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURE_FORMATS = ("svg", "pdf", "png")
PANEL_SIZE_INCHES = 4.6, 3.2  # width and height
_MATPLOTLIB_LOCK = threading.Lock()  # matplotlib's rcParams are global to the process


@dataclass(frozen=True)
class FigureSpecification:
    """A figure that is drawn on demand.

    Attributes
    ----------
    draw_function : Callable[[Figure], object]
        Draws into an empty figure.
    size_inches : tuple[float, float]
        Width and height.
    """

    draw_function: Callable[[Figure], object]
    size_inches: tuple[float, float] = PANEL_SIZE_INCHES

    @contextmanager
    def open_figure(self, dpi: float = 100) -> Iterator[Figure]:
        """Draw and yield the figure. A process-wide lock is held during the block.

        Parameters
        ----------
        dpi : float
            Resolution, in pixels per inch.
        """
        import matplotlib
        from matplotlib.figure import Figure

        with (
            _MATPLOTLIB_LOCK,
            matplotlib.rc_context(
                {
                    "svg.fonttype": "none",  # text stays editable
                    "pdf.fonttype": 42,
                    "text.parse_math": False,  # a $ in a group's name is literal
                    "axes.spines.top": False,
                    "axes.spines.right": False,
                }
            ),
        ):
            figure = Figure(self.size_inches, dpi, layout="constrained")
            self.draw_function(figure)
            yield figure

    def encode_figure(self, file_format: str) -> bytes:
        """Return the figure as the contents of a file, with raster images at 300 dpi.

        Parameters
        ----------
        file_format : str
            One of `FIGURE_FORMATS`.
        """
        buffer = io.BytesIO()
        with self.open_figure() as figure:
            figure.savefig(buffer, format=file_format, dpi=300)
        return buffer.getvalue()
