"""Checks that positions, masks and stimuli from the user are valid for a series."""

from spinetrace.core.errors import InputError
from spinetrace.core.frames.series_model import SeriesModel
from spinetrace.core.image.segmentation import Seed
from spinetrace.core.image.series import Series
from spinetrace.core.measure.dendritic_segments import SegmentEndpoints
from spinetrace.core.measure.experiment import Experiment
from spinetrace.core.messages import Option
from spinetrace.core.numerics.patch import Patch
from spinetrace.project.project import MAX_SPINE_NUMBER

MAX_SPINE_COUNT = 5000
MAX_OUTLINE_SIZE_UM = 8.0
"""The limit on the longer side of a spine's bounding box."""
_MAX_LISTED_NUMBERS = 12  # spine or frame numbers in one warning


def check_stretch_ends(dendrite: int, endpoints: SegmentEndpoints, series: Series) -> None:
    """Validate the endpoints of one dendritic segment.

    Parameters
    ----------
    dendrite : int
        The user's dendrite number.
    endpoints : SegmentEndpoints
        The two ends, and any waypoints between them.
    series : Series
        The series that they must lie in.

    Raises
    ------
    InputError
        If `dendrite` is out of range, an end is missing, or a point is outside the series.
    """
    if not 0 <= dendrite <= MAX_SPINE_NUMBER:
        raise InputError(f"A dendrite cannot have the number {dendrite}. Number them from 0 to {MAX_SPINE_NUMBER}.")
    if len(endpoints) < 2:
        raise InputError(f"The stretch of dendrite {dendrite} lacks an end. Give both, under the same number.")
    for endpoint in endpoints:
        check_position(f"An end of dendrite {dendrite}'s stretch", "the shaft", endpoint, series)


def check_seed(spine: int, seed: Seed, series: Series, noun: str = "seed") -> None:
    """Validate a spine's number and position.

    Parameters
    ----------
    spine : int
        The spine number.
    seed : Seed
        The frame and the position.
    series : Series
        The series that it must lie in.
    noun : str
        What the error message calls the position.

    Raises
    ------
    InputError
        If `spine` is out of range, or `seed` is outside the series.
    """
    check_spine_number(spine)
    check_position(f"The {noun} of spine {spine}", "the spine's head", seed, series)


def check_position(subject: str, target: str, seed: Seed, series: Series) -> None:
    """Check that a position is inside a series.

    Parameters
    ----------
    subject : str
        What the error message calls the position, capitalized.
    target : str
        What the position should be on, such as "the shaft".
    seed : Seed
        The frame and the position.
    series : Series
        Provides the bounds.

    Raises
    ------
    InputError
        If the frame, z, y or x is out of range.
    """
    frame_count = len(series)
    height, width = series.plane_shape
    if not 0 <= seed.frame < frame_count:
        raise InputError(f"{subject} is in frame {seed.frame}, but the frames are 0 to {frame_count - 1}.")
    if not -0.5 <= seed.position.z_slices <= series.slice_count - 0.5:
        raise InputError(
            f"{subject} has z = {seed.position.z_slices:g}, but the slices are 0 to {series.slice_count - 1}."
        )
    if not (-0.5 <= seed.position.y_px <= height - 0.5 and -0.5 <= seed.position.x_px <= width - 0.5):
        raise InputError(
            f"{subject}, at y = {seed.position.y_px:g}, x = {seed.position.x_px:g}, is outside the image of "
            f"{height} × {width} pixels. Put it on {target}, in pixels."
        )


def check_frame_not_omitted(spine: int, frame: int, series: Series) -> None:
    """Check that a seed's frame has pixels to start from.

    Parameters
    ----------
    spine, frame : int
        The spine number, and the frame of its seed.
    series : Series
        Provides the omitted frames.

    Raises
    ------
    InputError
        If the user omitted `frame`.
    """
    if frame in series.corrector.options.omitted_frames:
        raise InputError(
            t"The seed of spine {spine} is in frame {frame}, which is omitted. "
            t"Put the seed in another frame, or change {Option('omit_frames')}."
        )


def check_stimulus(experiment: Experiment, series: Series) -> None:
    """Check that there are frames before and after the stimulus.

    Parameters
    ----------
    experiment : Experiment
        Its stimulus time is in the time unit of `series`.
    series : Series
        Provides the frame times.

    Raises
    ------
    InputError
        If the stimulus is not after the first frame, or is after the last.
    """
    if not 0 < experiment.stimulus <= series.frame_times[-1] + 1e-6:
        raise InputError(
            f"A stimulus at {experiment.stimulus:g} leaves no frame on one side of it. The series runs from 0 to "
            f"{series.frame_times[-1]:g} {series.time_unit}."
        )


def check_reference(spine: int, reference: Seed, series_model: SeriesModel) -> None:
    """Check that the centre of a reference segment is on a shaft.

    Parameters
    ----------
    spine : int
        The spine that is normalized to it.
    reference : Seed
        The frame and the position.
    series_model : SeriesModel
        The registered series, with its shafts.

    Raises
    ------
    InputError
        If `reference` is outside the series or on no shaft.
    """
    check_seed(spine, reference, series_model.series)
    if not series_model.find_attachment_points({spine: reference})[spine]:
        raise InputError(
            f"The reference of spine {spine} is on no shaft, at y = {reference.position.y_px:.0f}, "
            f"x = {reference.position.x_px:.0f}. Put it on a shaft, or draw the shaft if it was not found."
        )


def check_mask_size(spine: int, mask: Patch, series: Series) -> None:
    """Check that a mask can be a single spine.

    Parameters
    ----------
    spine : int
        The spine number.
    mask : Patch
        A boolean crop, in pixels.
    series : Series
        Provides the pixel size. Without a physical grid, any size is valid.

    Raises
    ------
    InputError
        If `spine` is out of range, or `mask` exceeds `MAX_OUTLINE_SIZE_UM`.
    """
    check_spine_number(spine)
    size_um = max(mask.values.shape) * series.grid.pixel_size
    if size_um > MAX_OUTLINE_SIZE_UM and series.has_physical_grid:
        raise InputError(
            f"The outline of spine {spine} is {size_um:.0f} µm across, over the limit of {MAX_OUTLINE_SIZE_UM:g} µm. "
            "Keep it to one spine, or check the pixel size."
        )


def check_spine_number(spine: int) -> None:
    """Raise `InputError` unless `spine` fits in a 16-bit label image."""
    if not 1 <= spine <= MAX_SPINE_NUMBER:
        raise InputError(
            f"A spine cannot have the number {spine}. Number them from 1 to {MAX_SPINE_NUMBER}; 0 is background."
        )


def format_numbers(numbers: set[int]) -> str:
    """Return the lowest `numbers` separated by commas, and the count of the omitted ones, for a warning."""
    text = ", ".join(map(str, sorted(numbers)[:_MAX_LISTED_NUMBERS]))
    omitted_count = len(numbers) - _MAX_LISTED_NUMBERS
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
