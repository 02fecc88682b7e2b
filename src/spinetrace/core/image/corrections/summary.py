"""Describes the corrections of a series, for the window, the log and the report."""

from collections.abc import Collection

import numpy as np

from spinetrace.core.image.corrections.options import CORRECTION_NAMES, CorrectionName, format_frame_ranges
from spinetrace.core.image.corrections.record import FrameCorrection
from spinetrace.core.image.series import Series

CORRECTION_LABELS: dict[CorrectionName, str] = {
    "scan-offset": "Bidirectional scan offset",
    "repeat-motion": "Motion between repeats",
    "slice-motion": "Motion between slices",
    "stimulation-light": "Stimulation light",
    "padding": "Padding",
}
_METHODS: dict[CorrectionName, str] = {
    "scan-offset": "The offset between the lines of the bidirectional scan was corrected",
    "repeat-motion": "The repeated frames of each slice were registered before averaging",
    "slice-motion": "Slices were aligned to their neighbours",
    "stimulation-light": "Scan lines with stimulation light were treated as missing data",
    "padding": "Padding at the border was treated as missing data",
}
_MAX_LISTED_RANGE_COUNT = 8


def list_applicable_corrections(series: Series) -> list[CorrectionName]:
    """Return the corrections that the layout of `series` allows, whether or not they are turned on."""
    is_applicable = {
        "repeat-motion": getattr(series.frames, "has_repeats", False),
        "slice-motion": series.slice_count > 1,
    }
    return [name for name in CORRECTION_NAMES if series.has_physical_grid and is_applicable.get(name, True)]


def describe_sizes(series: Series) -> dict[CorrectionName, str]:
    """Return the size of each correction that was applied, with its frames, such as "6.0 pixels in frames 0-9".

    Parameters
    ----------
    series : Series
        Only the frames that have been read so far count. No pixel is read.
    """
    corrector = series.corrector
    records = {
        index: record for index, record in corrector.records.items() if index not in corrector.options.omitted_frames
    }
    pixel_sizes_um = np.array(series.grid.pixel_sizes)
    sizes: dict[CorrectionName, str] = {}
    if offsets := {index: record.scan_offset_px for index, record in records.items() if record.scan_offset_px}:
        extremes = dict.fromkeys(f"{offset:.1f}" for offset in (min(offsets.values()), max(offsets.values())))
        sizes["scan-offset"] = f"{' to '.join(extremes)} pixels in {_format_frames(offsets)}"
    if registered := {index: record for index, record in records.items() if record.repeat_shifts_px}:
        sizes["repeat-motion"] = _describe_repeats(registered, pixel_sizes_um)
    if shifts := {index: record.slice_shifts_px for index, record in records.items() if record.slice_shifts_px}:
        max_shift_um = np.linalg.norm(np.vstack(list(shifts.values())) * pixel_sizes_um, axis=1).max()
        sizes["slice-motion"] = f"up to {max_shift_um:.2f} µm in {_format_frames(shifts)}"
    if bands := {index: record.lit_rows for index, record in records.items() if record.lit_rows}:
        line_count = sum(stop - start for frame_bands in bands.values() for _, start, stop in frame_bands)
        sizes["stimulation-light"] = f"{line_count} lines in {_format_frames(bands)}"
    if fractions := {index: record.padding_fraction for index, record in records.items() if record.padded_slices}:
        sizes["padding"] = f"up to {max(fractions.values()):.1%} of the pixels in {_format_frames(fractions)}"
    return sizes


def list_applied_corrections(series: Series) -> list[str]:
    """Return a sentence for each correction that was applied to the frames of `series` that have been read."""
    return [f"{_METHODS[name]} ({size})." for name, size in describe_sizes(series).items()]


def describe_methods(series: Series) -> str:
    """Return the sentences of a methods paragraph on the corrections. Any frame not yet examined is read.

    Parameters
    ----------
    series : Series
        For objects other than spines, only its omitted frames are described.
    """
    options = series.corrector.options
    for index in range(len(series)):
        series.corrector.get_correction(index)
    sentences = list_applied_corrections(series)
    unapplied_names = [name for name in list_applicable_corrections(series) if name not in describe_sizes(series)]
    for opening, is_skipped in (("Tested for and not found", False), ("Not tested for", True)):
        if labels := [
            CORRECTION_LABELS[name].lower() for name in unapplied_names if (name in options.skipped) == is_skipped
        ]:
            sentences.append(f"{opening}: {', '.join(labels)}.")
    if options.omitted_frames:
        sentences.append(f"The user excluded {_format_frames(options.omitted_frames)}.")
    return " ".join(sentences)


def _describe_repeats(records: dict[int, FrameCorrection], pixel_sizes_um: np.ndarray) -> str:
    shifts = [shift for record in records.values() for _, shifts in record.repeat_shifts_px for shift in shifts]
    max_shift_um = np.linalg.norm([shift or (0, 0) for shift in shifts] * pixel_sizes_um, axis=1).max()
    return f"up to {max_shift_um:.2f} µm in {_format_frames(records)}; repeats left out: {shifts.count(None)}"


def _format_frames(frames: Collection[int]) -> str:
    """Return "frame 3" or "frames 3, 7-9", or only their count if the list is long."""
    ranges = format_frame_ranges(frames)
    if len(ranges) > _MAX_LISTED_RANGE_COUNT:
        return f"{len(frames)} frames"
    return f"frame{'s' * (len(frames) > 1)} {', '.join(ranges)}"
