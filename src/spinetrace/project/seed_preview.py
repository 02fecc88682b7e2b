"""The outline that tracking would give a seed in its own frame, computed without changing the project."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from spinetrace.core.image.segmentation import Seed, Segmentation
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.numerics.threads import open_threads
from spinetrace.core.tracking.interval import TrackingInterval
from spinetrace.core.tracking.tracker import MultiTracker, TrackingContext, TrackingModel


def segment_seed(model: TrackingModel[Any, Any], seeds: Mapping[int, Seed], spine: int) -> Patch | None:
    """Segment one spine in the frame of its seed. Any thread may call this.

    Parameters
    ----------
    model : TrackingModel
        From `Project.create_tracking_model`.
    seeds : mapping of int to Seed
        By spine. The others in the same frame are its neighbours.
    spine : int
        A key of `seeds`.

    Returns
    -------
    Patch or None
        The mask in image pixels. None if it is empty.
    """
    seed = seeds[spine]
    known_segmentations: defaultdict[int, dict[int, Segmentation]] = defaultdict(dict)
    for neighbour, neighbour_seed in seeds.items():
        if neighbour != spine and neighbour_seed.frame == seed.frame:
            known_segmentations[seed.frame][neighbour] = Segmentation.from_marked_position(neighbour_seed.position)
    interval = TrackingInterval(spine, range(seed.frame, seed.frame + 1), seed)
    with open_threads(model.settings.threads) as threads:
        context = TrackingContext(known_segmentations, threads, lambda: False, 0, None)
        (update,) = MultiTracker([interval], model, context)
    return update.segmentations[spine].mask
