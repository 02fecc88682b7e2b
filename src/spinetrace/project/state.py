"""The undoable state of a project: tables of seeds, segmentations, the user's choices and pending work."""

from dataclasses import dataclass, field

from spinetrace.core.dendrite.tree import DendriteTree
from spinetrace.core.image.position import Position
from spinetrace.core.image.segmentation import Seed, Segmentation
from spinetrace.core.measure.experiment import Experiment
from spinetrace.core.numerics.compiled import Array

GAINS_KEY = "gains"
"""The key in `ProjectState.searches` of the search for new spines."""
WHOLE_FIELD_KEY = "whole_field"
"""The key in `ProjectState.searches` of the choice to score without a dendritic segment."""
EXPERIMENT_KEY = 0
"""The only key in `ProjectState.experiments`."""
TREE_KEY = 0
"""The only key in `ProjectState.trees`."""
Cell = tuple[int, int]
"""A spine number and a frame index."""
PendingFrames = bool | frozenset[int]
"""The value of an item of pending work: True, or for (spine, MEASURE_ONLY) the frames to measure."""


@dataclass
class ProjectState:
    """Everything that an edit can change, as tables. `Change` has one field for each table.

    Values are never modified in place, so a copy of the tables is a snapshot.

    Attributes
    ----------
    seeds : dict
        The seed of every spine, by spine number.
    segmentations : dict
        The segmentations, by (spine, frame).
    rejected_seeds : dict
        The detector's proposals that the user deleted, by (frame, y, x) with y and x in pixels.
    references : dict
        By spine: the centre of the dendritic segment that the user chose as its intensity reference.
    exclusions : dict
        The reason for excluding a spine from the measurements, by spine.
    drawn_shafts : dict
        The centre lines that the user drew, each (n, 2) float in pixels, by frame.
    trees : dict
        At most one dendrite tree, under `TREE_KEY`: the one that the user corrected or loaded.
    added_shafts : dict
        The spans of that tree under which no shaft was found, like `drawn_shafts`. They are fitted in addition.
    landmarks : dict
        Registration landmarks, by (landmark number, frame).
    experiments : dict
        At most one experiment, under `EXPERIMENT_KEY`.
    stretches : dict
        By the user's dendrite number: the two ends of the segment to count on, and any waypoints between them.
    classes : dict
        The morphological class that the user assigned, by (spine, frame).
    pending : dict
        Tracking and measuring still to do, by work item (see `TrackingJob`). It is part of the state so that neither
        undo nor a crash can lose it. The value of (spine, MEASURE_ONLY) is the set of frames to measure, or True for
        all.
    searches : dict
        Whether a kind of event was searched for. It is recorded before the first correction, which may move seeds.
    scored_frames : dict
        True for each frame that the user has searched for missed spines, in guided scoring.
    """

    seeds: dict[int, Seed] = field(default_factory=dict)
    segmentations: dict[Cell, Segmentation] = field(default_factory=dict)
    rejected_seeds: dict[tuple[int, float, float], Seed] = field(default_factory=dict)
    references: dict[int, Seed] = field(default_factory=dict)
    exclusions: dict[int, str] = field(default_factory=dict)
    drawn_shafts: dict[int, tuple[Array, ...]] = field(default_factory=dict)
    trees: dict[int, DendriteTree] = field(default_factory=dict)
    added_shafts: dict[int, tuple[Array, ...]] = field(default_factory=dict)
    landmarks: dict[tuple[int, int], Position] = field(default_factory=dict)
    experiments: dict[int, Experiment] = field(default_factory=dict)
    stretches: dict[int, tuple[Seed, ...]] = field(default_factory=dict)
    classes: dict[Cell, str] = field(default_factory=dict)
    pending: dict[Cell, PendingFrames] = field(default_factory=dict)
    searches: dict[str, bool] = field(default_factory=dict)
    scored_frames: dict[int, bool] = field(default_factory=dict)

    @property
    def experiment(self) -> Experiment | None:
        """The stimulation experiment, or None if there is no stimulus."""
        return self.experiments.get(EXPERIMENT_KEY)

    @property
    def tree(self) -> DendriteTree | None:
        """The user's dendrite tree, or None if the automatic one applies. See `tree_edits.get_tree`."""
        return self.trees.get(TREE_KEY)

    @property
    def gains_sought(self) -> bool:
        """Whether new spines were searched for. Clicks in the first frame alone can show losses, but no gain."""
        if GAINS_KEY in self.searches:
            return self.searches[GAINS_KEY]
        seed_segmentations = (self.segmentations.get((spine, seed.frame)) for spine, seed in self.seeds.items())
        is_marked = any(segmentation and segmentation.is_mark for segmentation in seed_segmentations)
        return is_marked or any(seed.is_proposed or seed.frame for seed in self.seeds.values())

    @property
    def has_legacy_measurements(self) -> bool:
        """Whether any measurement comes from an earlier version of the photometry."""
        return any(segmentation.legacy_measurement for segmentation in self.segmentations.values())

    def copy(self) -> ProjectState:
        """Return a snapshot that later edits do not affect."""
        return ProjectState(**{name: dict(table) for name, table in vars(self).items()})

    def get_frame_segmentations(self, frame: int) -> dict[int, Segmentation]:
        """Return the segmentations in `frame` by spine, in the order of `seeds`."""
        return {spine: segmentation for spine in self.seeds if (segmentation := self.segmentations.get((spine, frame)))}
