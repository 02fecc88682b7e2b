"""Orders the segmentations for review by confidence, and lists warnings about a tracking result."""

from spinetrace.core.image.series import Series
from spinetrace.core.messages import Message, Option
from spinetrace.core.tracking.confidence import REVIEW_CONFIDENCE_THRESHOLD
from spinetrace.project.state import ProjectState
from spinetrace.project.validation import format_numbers

_MIN_SEED_CONFIDENCE = 0.05  # under it, there is probably no spine at the seed


def sort_unchecked_by_confidence(state: ProjectState) -> list[tuple[int, int]]:
    """Return (spine, frame) of each unchecked segmentation, in order of increasing confidence.

    Parameters
    ----------
    state : ProjectState
        Supplies the segmentations. Excluded spines are skipped.
    """
    unchecked = [
        (segmentation.confidence, key)
        for key, segmentation in state.segmentations.items()
        if not segmentation.is_checked and key[0] not in state.exclusions
    ]
    return [key for _, key in sorted(unchecked)]


def list_warnings(state: ProjectState, series: Series) -> list[str]:
    """Return the problems that a user should know of even without reviewing the result.

    Parameters
    ----------
    state : ProjectState
        Is checked for implausible seeds, saturated spines and unregistered frames.
    series : Series
        Is checked for coarse pixels and unknown frame times.
    """
    seed_segmentations = {spine: state.segmentations.get((spine, seed.frame)) for spine, seed in state.seeds.items()}
    implausible_spines = {
        spine
        for spine, segmentation in seed_segmentations.items()
        if segmentation and segmentation.confidence < _MIN_SEED_CONFIDENCE
    }
    saturated_spines = {spine for (spine, _), segmentation in state.segmentations.items() if segmentation.is_saturated}
    unregistered_frames = {
        frame
        for (_, frame), segmentation in state.segmentations.items()
        if segmentation.diagnostics and not segmentation.diagnostics.is_registered
    } - series.corrector.options.omitted_frames
    messages = []
    if series.is_coarse:
        messages.append(
            f"At {max(series.grid.pixel_sizes):.2g} µm a pixel, a head is under two pixels wide. Shapes, classes and "
            "lengths are then unreliable, and close spines merge. Check the pixel size."
        )
    if series.times is None and len(series) > 1 and series.has_physical_grid:
        messages.append(
            Message(
                t"The times of the {len(series)} frames are unknown, so they are tracked as one imaging session. "
                t"If they are hours or days apart, that changes which spines are found: "
                t"give them with {Option('times')} or {Option('frame_interval')}."
            )
        )
    if implausible_spines:
        messages.append(
            f"Nothing like the training shapes was found at the seed of spine {format_numbers(implausible_spines)}. "
            "Check it."
        )
    if saturated_spines:
        messages.append(
            f"The image is saturated at spine {format_numbers(saturated_spines)}, so those volumes are less sure, or "
            "empty. See the column `saturated`."
        )
    if unregistered_frames:
        messages.append(
            f"Frame {format_numbers(unregistered_frames)} matches no earlier frame, so its spines are unobservable. "
            "Give landmarks in it and the last."
        )
    return messages


def list_low_confidence_keys(state: ProjectState) -> list[tuple[int, int]]:
    """Return (spine, frame) of the unchecked segmentations under the review threshold, the lowest first.

    Parameters
    ----------
    state : ProjectState
        Supplies the segmentations. Excluded spines are skipped.
    """
    return [
        key
        for key in sort_unchecked_by_confidence(state)
        if state.segmentations[key].confidence < REVIEW_CONFIDENCE_THRESHOLD
    ]


def sort_spines_by_confidence(state: ProjectState) -> list[int]:
    """Return the spine numbers, ordered by their least confident unchecked segmentation.

    Parameters
    ----------
    state : ProjectState
        Supplies the spines. Those with no unchecked segmentation come last.
    """
    unchecked_spines = [spine for spine, _ in sort_unchecked_by_confidence(state)]
    return list(dict.fromkeys([*unchecked_spines, *sorted(state.seeds)]))
