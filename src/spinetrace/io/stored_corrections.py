"""Converts the corrections of a series to and from their entry in a project's header."""

from dataclasses import asdict
from typing import Any

import numpy as np

from spinetrace.core.image.corrections.corrector import Corrector
from spinetrace.core.image.corrections.options import LEGACY_OPTIONS, CorrectionOptions
from spinetrace.core.image.corrections.record import NO_CORRECTION, FrameCorrection
from spinetrace.core.image.series import MAX_SIDE_PX
from spinetrace.io.headers import CorrectionsHeader


def pack_corrections(corrector: Corrector) -> dict[str, Any]:
    """Return the entries of `CorrectionsHeader` for the options and the estimates of `corrector`."""
    options = corrector.options
    records = sorted(corrector.records.items())
    return {
        "skipped": sorted(options.skipped),
        "omitted_frames": sorted(options.omitted_frames),
        "is_legacy": options.is_legacy,
        "unchanged_frames": [index for index, record in records if record == NO_CORRECTION],
        "corrected_frames": [(index, asdict(record)) for index, record in records if record != NO_CORRECTION],
    }


def unpack_corrections(
    header: CorrectionsHeader | None, shape: tuple[int, ...]
) -> tuple[CorrectionOptions, dict[int, FrameCorrection]]:
    """Return the stored options, and the stored estimates by frame index.

    Parameters
    ----------
    header : CorrectionsHeader or None
        None in a project that predates the corrections.
    shape : tuple of int
        Of the image: YX, TYX or TZYX.

    Raises
    ------
    ValueError
        If a correction does not fit `shape`.
    """
    if header is None:
        return LEGACY_OPTIONS, {}
    frame_count = shape[0] if len(shape) > 2 else 1
    slice_count = shape[1] if len(shape) == 4 else 1
    records = dict.fromkeys(header.unchanged_frames, NO_CORRECTION) | dict(header.corrected_frames)
    if not all(0 <= index < frame_count for index in (*records, *header.omitted_frames)):
        raise ValueError(f"A correction refers to a frame outside 0 to {frame_count - 1}.")
    for index, record in header.corrected_frames:
        repeat_shifts = [shift for _, shifts in record.repeat_shifts_px for shift in shifts if shift]
        sizes = [
            record.scan_offset_px,
            *np.ravel([*record.slice_shifts_px, *repeat_shifts]),
            *np.ravel(record.lit_rows),
        ]
        if len(record.slice_shifts_px) not in (0, slice_count) or not all(abs(size) <= MAX_SIDE_PX for size in sizes):
            raise ValueError(f"The correction of frame {index} does not fit an image of shape {shape}.")
    return CorrectionOptions(frozenset(header.skipped), frozenset(header.omitted_frames), header.is_legacy), records
