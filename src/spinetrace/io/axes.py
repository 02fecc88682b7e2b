"""Validation and inference of an image's axes, and the errors that request a missing read option."""

from typing import Any

from spinetrace.core.errors import InputError
from spinetrace.core.messages import Option


class AxesRequiredError(InputError):
    """The image's axes are ambiguous.

    Parameters
    ----------
    cause : str
        A sentence that explains the ambiguity.
    axes : str
        The likeliest axes, shown as an example.
    """

    def __init__(self, cause: str, axes: str) -> None:
        super().__init__(t"{cause} Give its axes, with {Option('axes', axes)} or the like.")


class ChannelRequiredError(InputError):
    """No valid channel was selected.

    Parameters
    ----------
    name : str
        The image's name in the message.
    channel_count : int
        Number of channels in the image.
    """

    def __init__(self, name: str, channel_count: int) -> None:
        channels_text = f"{channel_count} channels" if channel_count > 1 else "one channel"
        option = Option("channel", f"0 to {channel_count - 1}")
        super().__init__(t"{name} has {channels_text}. Choose the one that fills the cell, with {option}.")
        self.channel_count = channel_count


class StagePositionRequiredError(InputError):
    """No valid stage position was selected.

    Parameters
    ----------
    name : str
        The image's name in the message.
    position_count : int
        Number of positions, scenes or series in the file.
    """

    def __init__(self, name: str, position_count: int) -> None:
        positions_text = (
            f"{position_count} stage positions, scenes or series" if position_count > 1 else "one stage position"
        )
        option = Option("stage_position", f"0 to {position_count - 1}")
        super().__init__(t"{name} holds {positions_text}. Choose one, with {option}.")


def validate_axes(axes: str, shape: tuple[int, ...], name: str) -> str:
    """Return `axes` stripped and in upper case.

    Parameters
    ----------
    axes : str
        Distinct letters from TZCYX, including "YX".
    shape : tuple[int, ...]
        Must have one dimension per letter.
    name : str
        The image's name in error messages.

    Raises
    ------
    InputError
        If `axes` is invalid for `shape`.
    """
    axes = axes.strip().upper()
    if len(axes) != len(shape) or len(set(axes)) != len(axes) or not set(axes) <= set("TZCYX") or "YX" not in axes:
        raise InputError(
            f"{name} has shape {shape}, which the axes {axes} do not fit. Give T, Z, C, Y or X for each, as in TCYX."
        )
    return axes


def validate_channel(name: str, channel_count: int, channel: int | None) -> int:
    """Return the index of the channel to track.

    Parameters
    ----------
    name : str
        The image's name in error messages.
    channel_count : int
        Number of channels in the image.
    channel : int or None
        May be None if there is only one.

    Raises
    ------
    ChannelRequiredError
        If `channel` is missing or out of range.
    """
    if channel is None and channel_count == 1:
        return 0
    if channel is None or not 0 <= channel < channel_count:
        raise ChannelRequiredError(name, channel_count)
    return channel


def make_plane_index(axes: str, frame: int | slice, channel: int, z: int | slice = 0) -> tuple[Any, ...]:
    """Return the index tuple that selects whole YX planes from an array.

    Parameters
    ----------
    axes : str
        The array's axis letters.
    frame : int or slice
        Index on the T axis, if there is one. Likewise `channel` for C and `z` for Z.
    """
    return tuple({"T": frame, "C": channel, "Z": z}.get(axis, slice(None)) for axis in axes)


def infer_axes(shape: tuple[int, ...]) -> str:
    """Return the likeliest axis letters of an unlabelled array.

    Parameters
    ----------
    shape : tuple[int, ...]
        An axis of length 4 or less is taken for channels rather than slices.
    """
    if len(shape) > 2 and shape[-1] <= 4:
        return "TZYXC"[: len(shape) - 3] + "YXC"
    if len(shape) == 5:
        return "TCZYX" if shape[1] <= 4 < shape[2] else "TZCYX"
    return "TCYX" if len(shape) == 4 and shape[1] <= 4 else "TZ"[: len(shape) - 2] + "YX"
