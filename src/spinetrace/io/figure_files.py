"""Saves a figure to a file."""

from pathlib import Path

from spinetrace.core.errors import InputError
from spinetrace.io.output_writer import Destination, InputPaths, OutputSet
from spinetrace.plotting.figures import FIGURE_FORMATS, FigureSpecification


def save_figure(specification: FigureSpecification, path: Path, input_paths: InputPaths = ()) -> None:
    """Write a figure in the format that the suffix of `path` names.

    Parameters
    ----------
    specification : FigureSpecification
        The figure to render.
    path : Path
        The output file, ending in .svg, .pdf or .png.
    input_paths : InputPaths
        Input files, which must not be overwritten.

    Raises
    ------
    InputError
        If the suffix names no supported format.
    """
    file_format = path.suffix.lower()[1:]
    if file_format not in FIGURE_FORMATS:
        raise InputError(f"{path.name} has no suffix of a figure format. Use .svg, .pdf or .png.")
    destination = Destination(path.parent, OutputSet("a saved plot", [path.name]), input_paths)
    destination.write_files(
        {path.name: lambda staged_path: staged_path.write_bytes(specification.encode_figure(file_format))}
    )
