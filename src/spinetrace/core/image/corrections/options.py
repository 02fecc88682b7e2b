"""The user's choice of corrections, and of frames to leave out."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, cast, get_args

import numpy as np

from spinetrace.core.errors import InputError
from spinetrace.core.messages import Option

CorrectionName = Literal["scan-offset", "repeat-motion", "slice-motion", "stimulation-light", "padding"]
CORRECTION_NAMES: tuple[CorrectionName, ...] = get_args(CorrectionName)
type NamesInput = str | Iterable[str] | None
type FramesInput = int | str | Iterable[int] | None
_FRAME_RANGE = re.compile(r"([0-9]{1,9})(?:\.0+)?(?:[-–]([0-9]{1,9}))?")


@dataclass(frozen=True)
class CorrectionOptions:
    """What to correct in a series.

    Attributes
    ----------
    skipped : frozenset of str
        The corrections that are turned off.
    omitted_frames : frozenset of int
        The frames that are missing data by the user's choice.
    is_legacy : bool
        Whether the project predates these corrections, and the user has not chosen any since. Lines that a flash
        saturated or lit from end to end are then missing data, as they were when it was made.
    """

    skipped: frozenset[CorrectionName] = frozenset()
    omitted_frames: frozenset[int] = frozenset()
    is_legacy: bool = False

    @classmethod
    def from_keywords(
        cls, skip_corrections: NamesInput, omit_frames: FramesInput, frame_count: int
    ) -> CorrectionOptions:
        """Parse the user's input.

        Parameters
        ----------
        skip_corrections, omit_frames
            As for `spinetrace.track`.
        frame_count : int
            Of the series.

        Raises
        ------
        InputError
            If a name is unknown, or a frame is not in the series, or no frame remains.
        """
        return cls(_parse_names(skip_corrections), parse_omitted_frames(omit_frames, frame_count))

    @property
    def masks_flashes(self) -> bool:
        """Whether lines that are saturated, or brighter than the series' template, are missing data."""
        return self.is_legacy or "stimulation-light" not in self.skipped


LEGACY_OPTIONS = CorrectionOptions(frozenset(CORRECTION_NAMES), is_legacy=True)


def parse_omitted_frames(frames: FramesInput, frame_count: int) -> frozenset[int]:
    """Return the frame indices that the user gave.

    Parameters
    ----------
    frames : int, str, iterable of int or None
        Counted from 0. Text is such as "3, 7-9", in which a range includes both ends.
    frame_count : int
        Of the series.

    Raises
    ------
    InputError
        If an index is invalid or not in the series, or no frame remains.
    """
    if frames is None:
        return frozenset()
    text = ",".join(map(str, frames if isinstance(frames, Iterable) and not isinstance(frames, str) else [frames]))
    option = Option("omit_frames", text if len(text) < 60 else f"{text[:57]}...")
    is_omitted = np.zeros(frame_count, bool)
    for item in re.findall(r"[^\s,;]+", re.sub(r" ?([-–]) ?", r"\1", text)):
        match = _FRAME_RANGE.fullmatch(item)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < frame_count:
            raise InputError(t"{option} is not valid. Give frames from 0 to {frame_count - 1}, as in 3,7-9.")
        is_omitted[int(match[1]) : int(match[2] or match[1]) + 1] = True
    if is_omitted.all():
        raise InputError(t"{option} leaves no frame. Keep at least one.")
    return frozenset(np.flatnonzero(is_omitted).tolist())


def format_frame_ranges(frames: Iterable[int]) -> list[str]:
    """Return each run of consecutive `frames` as `parse_omitted_frames` reads it, such as "3" or "7-9"."""
    indices = np.array(sorted(frames), int)
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    return [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs if len(run)]


def _parse_names(names: NamesInput) -> frozenset[CorrectionName]:
    """Return the corrections that `names` lists. "all" stands for every one."""
    texts = names if isinstance(names, Iterable) and not isinstance(names, str) else ["" if names is None else names]
    items = {
        re.sub(r"[\s_]+", "-", item.strip().lower())
        for text in texts
        for item in re.split("[,;]", str(text))
        if item.strip()
    }
    if unknown_names := sorted(items - {"all", *CORRECTION_NAMES}):
        choices = ", ".join(CORRECTION_NAMES)
        raise InputError(
            t"{Option('skip_corrections', unknown_names[0])} is not valid. Give all, or any of: {choices}."
        )
    return frozenset(CORRECTION_NAMES) if "all" in items else cast(frozenset[CorrectionName], frozenset(items))
