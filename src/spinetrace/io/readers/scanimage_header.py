"""Parses the settings that ScanImage, from version 3, writes into the tags of each TIFF page."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np
import tifffile

from spinetrace.io.readers.units import convert_voxel_size

_SETTING = re.compile(r"^(?:state\.|(?:scanimage\.)?SI\d?\.)?([\w.]+) ?= ?(.*)$", re.MULTILINE)
_NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class VolumeLayout:
    """The scans that form one time point. A scan is one pass of the scanner over the field, in all channels.

    Attributes
    ----------
    channels : list of int
        Numbers of the saved channels, from 1.
    slice_count : int
    repeat_count : int
        Saved frames per slice.
    flyback_count : int
        Scans during the return of the z actuator, before averaging.
    average_count : float
        Scans that are averaged into each saved frame.
    is_fast_z : bool
        Whether volumes are scanned continuously.
    """

    channels: list[int]
    slice_count: int
    repeat_count: int
    flyback_count: int
    average_count: float
    is_fast_z: bool = False

    @property
    def scan_count(self) -> float:
        """Scans per time point, including the flyback."""
        return self.slice_count * self.repeat_count * self.average_count + self.flyback_count

    @property
    def page_count(self) -> int:
        """TIFF pages per time point, excluding the flyback."""
        return self.slice_count * self.repeat_count * len(self.channels)


class Header:
    """The `name = value` settings of one page, without the prefix that depends on the version.

    Parameters
    ----------
    page : tifffile.TiffPage or tifffile.TiffFrame
        Its file must be open.
    """

    def __init__(self, page: tifffile.TiffPage | tifffile.TiffFrame) -> None:
        page = page.aspage()
        self._settings = dict(_SETTING.findall(f"{page.software}\n{page.description}".replace("\r", "\n")))

    def get_numbers(self, name: str) -> list[float]:
        """Return all numbers in a setting, with `true` as 1, or an empty list if it is absent.

        Parameters
        ----------
        name : str
            Without the version's prefix, as in hStackManager.zs.
        """
        return [float(text) for text in _NUMBER.findall(self._settings.get(name, "").replace("true", "1"))]

    def get_number(self, *names: str, default: float = 0) -> float:
        """Return the first number of a setting.

        Parameters
        ----------
        *names : str
            Its names in different versions, in order of priority.
        default : float
            The result if none of them has a number.
        """
        return next((numbers[0] for numbers in map(self.get_numbers, names) if numbers), default)

    def get_scan_number(self) -> float:
        """Return the scanner's frame counter, from 1, or 0 if the header has none."""
        return self.get_number("frameNumberAcquisition", "frameNumbers")

    def get_timestamp(self) -> float:
        """Return seconds on the acquisition computer's clock: of the frame, or in version 3 of its trigger."""
        start_time = 0.0
        with suppress(ValueError, OverflowError):
            if trigger_time := self.get_numbers("internal.triggerTimeString"):
                month, day, year, hour, minute, second = trigger_time
            else:
                year, month, day, hour, minute, second = self.get_numbers("epoch")
            start_minute = datetime(int(year), int(month), int(day), int(hour), int(minute), tzinfo=UTC)
            start_time = start_minute.timestamp() + second
        return start_time + self.get_number("frameTimestamps_sec")

    def parse_layout(self) -> VolumeLayout:
        """Return the layout of one time point. The counts are not validated."""
        get_number = self.get_number
        channels = self._parse_saved_channels()
        average_count = get_number("acq.numAvgFramesSave", "hScan2D.logAverageFactor", "acqNumAveragedFrames") or 1
        scans_per_slice = get_number("acq.numberOfFrames", "hStackManager.framesPerSlice", "acqNumFrames") or 1
        if "acq.numAvgFramesSave" not in self._settings and get_number("acq.averaging"):
            average_count = scans_per_slice
        slice_count = get_number(
            "acq.numberOfZSlices",
            "hStackManager.actualNumSlices",
            "hStackManager.numSlices",
            "stackNumSlices",
            default=1,
        )
        has_enable_flag = "hStackManager.enable" in self._settings  # since 2019; if false, other settings are stale
        if slice_count <= 1 or (has_enable_flag and not get_number("hStackManager.enable")):
            return VolumeLayout(channels, slice_count=1, repeat_count=1, flyback_count=0, average_count=average_count)
        is_fast_z = get_number("hFastZ.enable", "fastZEnable")
        repeat_count = 1 if is_fast_z and not has_enable_flag else max(scans_per_slice // average_count, 1)
        flyback_count = is_fast_z * get_number("hFastZ.discardFlybackFrames", "fastZDiscardFlybackFrames", default=1)
        flyback_count *= get_number("hFastZ.numDiscardFlybackFrames", "fastZNumDiscardFrames")
        if scan_count := get_number("hStackManager.numFramesPerVolumeWithFlyback"):
            imaging_count = get_number("hStackManager.numFramesPerVolume", default=slice_count * scans_per_slice)
            flyback_count = scan_count - imaging_count
        return VolumeLayout(
            channels, int(slice_count), int(repeat_count), int(flyback_count), average_count, bool(is_fast_z)
        )

    def parse_z_spacing(self, slice_count: int) -> tuple[float | None, Sequence[int]]:
        """Parse the depths of the slices. A list of depths has priority over the step size, which can be stale.

        Parameters
        ----------
        slice_count : int
            A list of depths is used only if it has this many distinct values.

        Returns
        -------
        z_step : float or None
            In µm. 0 if it is unknown, and None if the spacing is uneven.
        slice_order : sequence of int
            The acquisition index of each slice, in order of depth.
        """
        is_arbitrary = self.get_number("hFastZ.useArbitraryZs") and self.get_number("hFastZ.enable")
        is_arbitrary = is_arbitrary or "arbitrary" in self._settings.get("hStackManager.stackDefinition", "")
        names = ["hStackManager.zs"]
        if is_arbitrary:
            names += ["hFastZ.userZs", "hStackManager.arbitraryZs"]
        for name in names:
            depths = np.array(list(dict.fromkeys(self.get_numbers(name))))
            if len(depths) == slice_count > 1 and np.isfinite(depths).all():
                order = np.argsort(-depths if (np.diff(depths) < 0).all() else depths)
                steps = np.diff(depths[order])
                z_step = round(float(steps.mean()), 6) if np.allclose(steps, steps[0], rtol=0.1) else None
                return z_step, order.tolist()
        if is_arbitrary:
            return 0, range(slice_count)
        z_step = self.get_number(
            "acq.zStepSize", "hStackManager.actualStackZStepSize", "hStackManager.stackZStepSize", "stackZStepSize"
        )
        return z_step, range(slice_count)

    def parse_pixel_size(self, shape: tuple[int, ...]) -> Any:
        """Compute the pixel size from the corners of the field of view.

        Parameters
        ----------
        shape : tuple of int
            Height and width of a page.

        Returns
        -------
        tuple of float or None
            Height and width in µm, or None if the header has no field of view.
        """
        corners_um = self.get_numbers("hRoiManager.imagingFovUm")
        if len(corners_um) != 8:
            return None
        width_um = math.dist(corners_um[0:2], corners_um[2:4])
        height_um = math.dist(corners_um[2:4], corners_um[4:6])
        return convert_voxel_size({"Y": height_um / shape[0], "X": width_um / shape[1]})["pixel_size"]

    def _parse_saved_channels(self) -> list[int]:
        """Return the channel numbers from the first setting that has them: the newest versions' are tried first."""
        channels = (
            self.get_numbers("hChannels.channelSave")
            or self.get_numbers("channelsSave")
            or [channel for channel in range(1, 5) if self.get_number(f"acq.savingChannel{channel}")]
            or list(range(1, min(int(self.get_number("acq.numberOfChannelsSave")), 4) + 1))
            or [1]
        )
        return [int(channel) for channel in channels]
