"""Exports the results of one series, for the command line, the Python interface and the window."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from spinetrace.analysis.label_frames import CompartmentFrames
from spinetrace.analysis.results import Result
from spinetrace.core.errors import InputError
from spinetrace.core.image.frame_stack import FrameStack
from spinetrace.core.messages import Option
from spinetrace.io.nwb import require_pynwb, write_nwb
from spinetrace.io.output_writer import Destination, FileWriter, InputPaths, OutputSet
from spinetrace.io.rois import write_rois
from spinetrace.io.spreadsheets import write_table, write_workbook
from spinetrace.io.swc import write_swc
from spinetrace.plotting.figures import FIGURE_FORMATS
from spinetrace.plotting.overlays import write_movie, write_overlay
from spinetrace.plotting.plots import list_exported_plots, make_plot
from spinetrace.plotting.report import write_report

DENDRITE_TABLE_NAMES = ("dendrites", "profile", "clustering")
"""The tables that only a result of spines has."""
_MAX_TIME_JITTER = 0.05  # fraction of the interval by which timestamps may deviate and still count as evenly spaced


def _write_labels(result: Result, path: Path, frames: FrameStack | None = None) -> None:
    """Write `frames`, or by default the result's labels, as a calibrated ImageJ TIFF."""
    series = result.series
    pixel_sizes = series.pixel_sizes
    metadata = {
        "unit": pixel_sizes and "um",
        "finterval": _get_even_interval(result),
        "spacing": series.is_stack and series.given_z_step,
    }
    _write_stack(
        frames or result.label_frames,
        path,
        metadata,
        imagej=True,
        resolution=pixel_sizes and (1 / pixel_sizes[1], 1 / pixel_sizes[0]),
    )


def _write_compartment(is_head: bool, result: Result, path: Path) -> None:
    """Write the labels of the heads, or of the necks."""
    _write_labels(result, path, CompartmentFrames(result.series, result.state, is_head))


def _write_ome_labels(result: Result, path: Path) -> None:
    """Write the labels as a calibrated OME-TIFF."""
    series = result.series
    pixel_height_um, pixel_width_um = series.pixel_sizes or (0, 0)
    metadata = {
        "PhysicalSizeX": pixel_width_um,
        "PhysicalSizeY": pixel_height_um,
        "PhysicalSizeZ": series.is_stack and series.given_z_step,
    }
    resolution_options = (
        {"resolution": (1e4 / pixel_width_um, 1e4 / pixel_height_um), "resolutionunit": "CENTIMETER"}
        if pixel_width_um
        else {}
    )
    timing: dict[str, Any] = {"TimeIncrement": _get_even_interval(result)}
    if series.times is not None and not timing["TimeIncrement"]:
        timing["Plane"] = {"DeltaT": np.repeat(series.times - series.times[0], series.slice_count).tolist()}
    _write_stack(result.label_frames, path, metadata | timing, ome=True, **resolution_options)


def _write_table(name: str, result: Result, path: Path) -> None:
    write_table(result.measurements if name == "measurements" else result.tables()[name], path)


def _write_plot(name: str, file_format: str, result: Result, path: Path) -> None:
    path.write_bytes(make_plot(name, result).encode_figure(file_format))


def _build_writers(has_stimulus: bool) -> dict[str, dict[str, Callable[[Result, Path], None]]]:
    """Return the writer functions, by kind of output and by file name."""
    table_names = ["volume-wide", "turnover", "survival", "events", "cohorts", "fates", *DENDRITE_TABLE_NAMES]
    table_names += ["change", "change-wide", "plasticity"] * has_stimulus
    return {
        "always": {"measurements.csv": partial(_write_table, "measurements"), "labels.tif": _write_labels},
        "tables": {f"{name}.csv": partial(_write_table, name) for name in table_names},
        "xlsx": {"tables.xlsx": lambda result, path: write_workbook(result.tables(), path)},
        "plots": {
            f"{name}.{file_format}": partial(_write_plot, name, file_format)
            for name in list_exported_plots(has_stimulus)
            for file_format in FIGURE_FORMATS
        },
        "report": {"report.html": write_report},
        "overlay": {"overlay.png": write_overlay},
        "heads": {"heads.tif": partial(_write_compartment, True)},
        "necks": {"necks.tif": partial(_write_compartment, False)},
        "ome": {"labels.ome.tif": _write_ome_labels},
        "rois": {"RoiSet.zip": write_rois},
        "movie": {"overlay.gif": write_movie},
        "nwb": {"results.nwb": write_nwb},
        "swc": {"dendrites.swc": lambda result, path: write_swc(result.tree, path)},
        "dendrites": {"dendrites.tif": lambda result, path: _write_labels(result, path, result.dendrite_label_frames)},
    }


def _has_result(directory: Path) -> bool:
    """Return whether `directory` holds a measurements table that Spinetrace wrote."""
    return has_columns(directory / "measurements.csv", "spine", "frame", "effective_particles")


def has_columns(path: Path, *names: str) -> bool:
    """Return whether a CSV file has certain columns, with any separator.

    Parameters
    ----------
    path : Path
        False is returned if it is not a file.
    names : str
        The first must be the first column. The others may be in any order.
    """
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        columns = re.findall(r"\w+", file.readline(10_000))
    return columns[:1] == [names[0]] and set(names) <= set(columns)


RESULT_OUTPUTS = OutputSet(
    "the results of one series", [name for writers in _build_writers(True).values() for name in writers], _has_result
)


@dataclass(frozen=True)
class ExportPlan:
    """Validated destination and selection of an export.

    Attributes
    ----------
    destination : Destination
        The output directory, with the inputs to protect.
    extra_outputs : list[str]
        Kinds of output in addition to the measurements and the labels.
    """

    destination: Destination
    extra_outputs: list[str]

    def get_writers(self, has_stimulus: bool) -> dict[str, Callable[[Result, Path], None]]:
        """Return the writer function of each file, by file name.

        Parameters
        ----------
        has_stimulus : bool
            Whether to include the tables and plots of a plasticity experiment.
        """
        return {
            name: writer
            for output_kind in ("always", *self.extra_outputs)
            for name, writer in _build_writers(has_stimulus)[output_kind].items()
        }


def parse_extra_outputs(extra_outputs: str | Iterable[str]) -> list[str]:
    """Return the kinds of output that the option `also` names.

    Parameters
    ----------
    extra_outputs : str or Iterable[str]
        Names in any case, as a list or separated by spaces, commas or semicolons.

    Raises
    ------
    InputError
        If a name is unknown, or if "nwb" is requested without pynwb.
    """
    text = extra_outputs if isinstance(extra_outputs, str) else " ".join(extra_outputs)
    output_kinds = re.findall(r"[^\s,;]+", text.lower())
    valid_kinds = list(_build_writers(True))
    for output_kind in output_kinds:
        if output_kind not in valid_kinds:
            raise InputError(f"There is no export named {output_kind!r}. Choose from: {', '.join(valid_kinds[1:])}.")
    if "nwb" in output_kinds:
        require_pynwb()
    return output_kinds


def plan_export(
    output_directory: Path,
    extra_outputs: str | Iterable[str],
    input_paths: InputPaths,
    *,
    has_stimulus: bool = False,
    output_set: OutputSet = RESULT_OUTPUTS,
) -> ExportPlan:
    """Validate an export before a long computation.

    Parameters
    ----------
    output_directory : Path
        Need not exist.
    extra_outputs : str or Iterable[str]
        See `parse_extra_outputs`.
    input_paths : InputPaths
        Files that must not be overwritten.
    has_stimulus : bool
        Whether the result will have a plasticity experiment, which adds files.
    output_set : OutputSet
        The set that the files belong to.

    Raises
    ------
    InputError
        If the directory is not writable, or a protected file would be overwritten.
    """
    plan = ExportPlan(Destination(output_directory, output_set, input_paths), parse_extra_outputs(extra_outputs))
    plan.destination.check_files(plan.get_writers(has_stimulus))
    return plan


def plan_optional_export(
    output_directory: str | PathLike[str] | None,
    extra_outputs: str | Iterable[str],
    input_paths: InputPaths,
    *,
    has_stimulus: bool,
) -> ExportPlan | None:
    """Return the plan for the options `out` and `also`, or None if no export is requested.

    Parameters
    ----------
    output_directory : str or PathLike[str] or None
        The option `out`.
    extra_outputs : str or Iterable[str]
        The option `also`.
    input_paths : InputPaths
        Files that must not be overwritten.
    has_stimulus : bool
        Whether the result will have a plasticity experiment.

    Raises
    ------
    InputError
        If `extra_outputs` is given without `output_directory`, or as `plan_export` does.
    """
    if output_directory is not None:
        return plan_export(Path(output_directory), extra_outputs, input_paths, has_stimulus=has_stimulus)
    if output_kinds := parse_extra_outputs(extra_outputs):
        raise InputError(
            t"{Option('also', ','.join(output_kinds))} has no effect without an output directory. Give {Option('out')}."
        )
    return None


def export_result(result: Result, plan: ExportPlan, extra_writers: Mapping[str, FileWriter] | None = None) -> None:
    """Write all planned files in one transaction.

    Parameters
    ----------
    result : Result
        The measured project.
    plan : ExportPlan
        From `plan_export`.
    extra_writers : Mapping[str, FileWriter] or None
        Further files of the same output set, by file name.
    """
    writers = plan.get_writers(result.experiment is not None)
    if not result.object_kind.is_spine:
        for name in DENDRITE_TABLE_NAMES:
            writers.pop(f"{name}.csv", None)
    plan.destination.write_files(
        {name: partial(writer, result) for name, writer in writers.items()} | dict(extra_writers or {})
    )


def _write_stack(frames: FrameStack, path: Path, metadata: dict[str, Any], **options: Any) -> None:
    """Write a compressed TIFF one plane at a time. Empty `metadata` values are omitted."""
    is_stack = frames.ndim == 4
    slice_count = frames.shape[1] if is_stack else 1
    planes = (frames.read_plane(index, z) for index in range(len(frames)) for z in range(slice_count))
    known_metadata = {name: value for name, value in metadata.items() if value}
    with tifffile.TiffWriter(path, imagej=options.pop("imagej", False), ome=options.pop("ome", False)) as file:
        file.write(
            planes,
            metadata={"axes": "TZYX" if is_stack else "TYX"} | known_metadata,
            shape=frames.shape,
            dtype=frames.dtype,
            compression="zlib",
            photometric="minisblack",
            **options,
        )


def _get_even_interval(result: Result) -> float | None:
    """Return the frame interval in seconds, or None if the times are unknown or unevenly spaced."""
    times = result.series.times
    if times is None or len(times) < 2:
        return None
    even_times, interval = np.linspace(times[0], times[-1], len(times), retstep=True)
    return float(interval) if np.abs(times - even_times).max() <= _MAX_TIME_JITTER * interval else None
