"""Exports masks, tables and traces as Neurodata Without Borders. The extra `nwb` installs pynwb."""

import io
import logging
import math
import re
import uuid
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from spinetrace.analysis.columns import get_column
from spinetrace.analysis.results import Result
from spinetrace.core.errors import InputError
from spinetrace.core.image.metadata import OPTION_PREFIX, Metadata
from spinetrace.core.image.segmentation import Segmentation
from spinetrace.core.image.series import Series
from spinetrace.core.messages import Option, join_messages
from spinetrace.core.settings import Settings

_TIME_TOLERANCE_SECONDS = 1e-6
logger = logging.getLogger("spinetrace")


def require_pynwb() -> None:
    """Raise InputError with installation instructions if pynwb is missing."""
    if not find_spec("pynwb"):
        raise InputError(
            'NWB needs pynwb. In your clone of Spinetrace, run: pip install ".[nwb]". '
            "If h5py has no build for your Python, use Python 3.14."
        )


def write_nwb(result: Result, path: Path) -> None:
    """Write an NWB file. Unknown metadata are listed in a warning and in the file's notes.

    Parameters
    ----------
    result : Result
        Its series supplies the acquisition metadata.
    path : Path
        Overwritten unconditionally.
    """
    import h5py
    from pynwb import NWBHDF5IO
    from pynwb.ophys import ImageSegmentation

    series = result.series
    segmentations = result.state.segmentations
    metadata = series.metadata
    if metadata.excitation_nm is None and result.settings.laser_nm != Settings.laser_nm:
        metadata = replace(metadata, excitation_nm=result.settings.laser_nm)
    file = _create_file(result, metadata)
    module = file.create_processing_module("ophys", "Spine outlines and traces")
    plane = _create_imaging_plane(file, result, metadata)
    for name, table in result.tables().items():
        if len(table) and not name.endswith("-wide"):
            module.add(_convert_table(name, table))
    seconds = series.frame_times if series.times is None else series.times - series.times[0]
    if result.experiment:
        _add_stimulus_epoch(file, result.experiment.stimulus * (1 if series.times is None else 60), seconds)
    masked_segmentations = {key: segmentations[key] for key in sorted(segmentations) if segmentations[key].mask}
    if masked_segmentations:
        image_segmentation = ImageSegmentation()
        module.add(image_segmentation)
        # In reverse, so that the earliest frame is assigned last.
        first_cells = {spine: (spine, frame) for spine, frame in reversed(masked_segmentations)}
        first_cells = dict(sorted(first_cells.items()))
        _add_masks(image_segmentation, plane, "outlines", "Each spine in each frame", masked_segmentations, series)
        spines = _add_masks(
            image_segmentation,
            plane,
            "spines",
            "The first outline of each spine",
            {key: masked_segmentations[key] for key in first_cells.values()},
            series,
        )
        _add_traces(module, spines, result, seconds)
    # After a failed write, HDF5 prints tracebacks and may crash at exit, so it writes to memory.
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as hdf5_file, NWBHDF5IO(file=hdf5_file, mode="w") as stream:
        stream.write(file)
    path.write_bytes(buffer.getbuffer())
    if unknown_fields := [name for name in metadata.list_unknown_fields() if name != "emission_nm"]:
        logger.warning(
            "The NWB file lacks metadata that an archive needs, which cannot be added later. Export it again with %s.",
            join_messages((Option(OPTION_PREFIX + name) for name in unknown_fields), ", "),
        )


def _create_file(result: Result, metadata: Metadata) -> Any:
    """Return an empty NWBFile with the session's and the subject's metadata."""
    from pynwb import NWBFile
    from pynwb.file import Subject

    notes = ["Times count from the first frame. A start time that had no time zone is written as UTC."]
    if unknown_fields := metadata.list_unknown_fields():
        notes.append(f"Unknown to Spinetrace: {', '.join(unknown_fields)}.")
    if metadata.start_time is None:
        notes.append("session_start_time is a placeholder, since the acquisition date is unknown.")
    if result.series.times is None:
        notes.append("The frame times are unknown, so all times are frame numbers.")
    subject = None
    if metadata.subject or metadata.species or metadata.sex or metadata.age:
        subject = Subject(
            subject_id=metadata.subject and re.sub(r"[/\\]", "-", metadata.subject),  # DANDI builds paths from it
            description=metadata.subject and f"Animal {metadata.subject}",
            species=metadata.species,
            sex=metadata.sex or "U",
            age=metadata.age,
        )
    return NWBFile(
        session_description=f"Dendritic spines in {result.name or 'a time series'}",
        identifier=str(uuid.uuid4()),
        session_start_time=metadata.start_time or datetime.fromtimestamp(0, UTC),
        subject=subject,
        notes=" ".join(notes),
        was_generated_by=[["Spinetrace", version("napari-spinetrace")]],
    )


def _create_imaging_plane(file: Any, result: Result, metadata: Metadata) -> Any:
    from pynwb.ophys import OpticalChannel

    series = result.series
    spacing = series.pixel_sizes and [*series.pixel_sizes[::-1], *[series.z_step] * series.is_stack]
    return file.create_imaging_plane(
        name="ImagingPlane",
        optical_channel=OpticalChannel(
            name="OpticalChannel", description="The tracked channel", emission_lambda=metadata.emission_nm or math.nan
        ),
        description=f"Frames of {series.plane_shape[1]} columns (x) and {series.plane_shape[0]} rows (y)",
        device=file.create_device(name="Microscope", description="The microscope that acquired the series"),
        excitation_lambda=metadata.excitation_nm or math.nan,
        indicator=metadata.indicator or "unknown",
        location=metadata.location or "unknown",
        grid_spacing=spacing,
        grid_spacing_unit="micrometers",
    )


def _add_stimulus_epoch(file: Any, start: float, seconds: np.ndarray) -> None:
    """Add an epoch from `start`, in seconds, to the next frame."""
    from pynwb.epoch import TimeIntervals

    later_times = seconds[seconds > start + _TIME_TOLERANCE_SECONDS]
    last_interval = seconds[-1] - seconds[-2] if len(seconds) > 1 else 1
    stop = later_times[0] if len(later_times) else start + last_interval
    description = "From the onset of the stimulus to the next frame. The duration of the stimulus is unknown."
    file.epochs = TimeIntervals(name="epochs", description=description)
    file.add_epoch(float(start), float(stop), ["stimulus"])


def _add_masks(
    image_segmentation: Any,
    plane: Any,
    name: str,
    description: str,
    segmentations: Mapping[tuple[int, int], Segmentation],
    series: Series,
) -> Any:
    """Add and return a PlaneSegmentation with one row per (spine, frame)."""
    from hdmf.backends.hdf5 import H5DataIO
    from hdmf.common import VectorData, VectorIndex

    masks = [_list_mask_coordinates(segmentation, frame, series) for (_, frame), segmentation in segmentations.items()]
    coordinates = np.concatenate(masks)
    axes = "xyz"[: coordinates.shape[1]]
    records = np.ones(len(coordinates), [*((axis, np.uint32) for axis in axes), ("weight", np.float32)])
    for axis, values in zip(axes, coordinates.T, strict=True):
        records[axis] = values
    column_name = "voxel_mask" if "z" in axes else "pixel_mask"
    data = VectorData(
        name=column_name, description="The pixels inside each outline", data=H5DataIO(records, compression="gzip")
    )
    spines, frames = np.transpose(list(segmentations))
    columns = [
        VectorData(name="spine", description="The spine's number", data=spines),
        VectorData(name="frame", description="Counted from 0", data=frames),
        data,
        VectorIndex(
            name=f"{column_name}_index", data=np.cumsum([len(mask) for mask in masks], dtype=np.uint64), target=data
        ),
    ]
    return image_segmentation.create_plane_segmentation(
        name=name, description=description, imaging_plane=plane, columns=columns
    )


def _list_mask_coordinates(segmentation: Segmentation, frame: int, series: Series) -> np.ndarray:
    """Return (pixel_count, 2) x and y of the mask's pixels in the source, or (voxel_count, 3) x, y and z in a stack."""
    correction = series.corrector.get_correction(frame)
    coordinates = []
    for z in segmentation.depth.slices if segmentation.depth else [0]:
        if mask := segmentation.get_slice_mask(z):
            pixels = correction.locate_source_pixels(np.argwhere(mask.values) + np.array([mask.top, mask.left]), z)
            is_inside = ((pixels >= 0) & (pixels < series.plane_shape)).all(1)
            coordinates.append(np.insert(pixels[is_inside, ::-1], 2, z, axis=1))
    return np.concatenate(coordinates)[:, : 3 if segmentation.depth else 2]


def _add_traces(module: Any, spines: Any, result: Result, seconds: np.ndarray) -> None:
    """Add a (frame_count, spine_count) RoiResponseSeries for each trace column."""
    from pynwb.ophys import Fluorescence

    traces = Fluorescence()
    module.add(traces)
    table = result.measurements
    intervals = np.diff(seconds)
    is_regular = result.series.times is not None and len(intervals) and np.ptp(intervals) <= _TIME_TOLERANCE_SECONDS
    timing = {"starting_time": 0.0, "rate": float(1 / intervals.mean())} if is_regular else {"timestamps": seconds}
    for column in table:
        declaration = get_column(str(column))
        if declaration.is_trace:
            traces.create_roi_response_series(
                name=column,
                data=table.pivot(index="frame", columns="spine", values=column)[spines["spine"].data].to_numpy(float),
                rois=spines.create_roi_table_region(
                    description="Every spine with an outline", region=list(range(len(spines)))
                ),
                unit=declaration.ascii_unit,
                **timing,
                description=f"{declaration.plain_description}. NaN where it was not measured.",
                comments="The times are not known: these are frame numbers." * (result.series.times is None),
            )


def _convert_table(name: str, table: pd.DataFrame) -> Any:
    """Return a DynamicTable. HDF5 has no missing value, so those become NaN or empty text."""
    from hdmf.common import DynamicTable, VectorData

    def convert_column(column: pd.Series) -> Any:
        if not pd.api.types.is_numeric_dtype(column):
            return column.astype(object).fillna("").map(str).tolist()
        return column.to_numpy(float, na_value=np.nan) if column.hasnans else np.array(column.tolist())

    def describe_column(header: str) -> str:
        if name != "measurements":
            return "See Measurements in Spinetrace's manual"
        declaration = get_column(header)
        return declaration.plain_description + (f". Unit: {declaration.ascii_unit}" if declaration.unit else "")

    columns = [
        VectorData(name=str(header), description=describe_column(str(header)), data=convert_column(column))
        for header, column in table.items()
    ]
    return DynamicTable(name=name, description=f"The same as {name}.csv", columns=columns)
