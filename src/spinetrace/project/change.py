"""A typed, invertible set of changes to the tables of a `ProjectState`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from spinetrace.core.dendrite.tree import DendriteTree
from spinetrace.core.image.position import Position
from spinetrace.core.image.segmentation import Seed, Segmentation
from spinetrace.core.measure.experiment import Experiment
from spinetrace.core.numerics.compiled import Array
from spinetrace.project.state import Cell, PendingFrames, ProjectState


@dataclass(kw_only=True, eq=False)
class Change:
    """New entries for the tables of `ProjectState`, which documents each field. A value of None deletes its key.

    Changes combine like dictionaries: in ``first | second``, the entries of `second` take precedence. A change
    without entries is false.
    """

    seeds: dict[int, Seed | None] = field(default_factory=dict)
    segmentations: dict[Cell, Segmentation | None] = field(default_factory=dict)
    rejected_seeds: dict[tuple[int, float, float], Seed | None] = field(default_factory=dict)
    references: dict[int, Seed | None] = field(default_factory=dict)
    exclusions: dict[int, str | None] = field(default_factory=dict)
    drawn_shafts: dict[int, tuple[Array, ...] | None] = field(default_factory=dict)
    trees: dict[int, DendriteTree | None] = field(default_factory=dict)
    added_shafts: dict[int, tuple[Array, ...] | None] = field(default_factory=dict)
    landmarks: dict[tuple[int, int], Position | None] = field(default_factory=dict)
    experiments: dict[int, Experiment | None] = field(default_factory=dict)
    stretches: dict[int, tuple[Seed, ...] | None] = field(default_factory=dict)
    classes: dict[Cell, str | None] = field(default_factory=dict)
    pending: dict[Cell, PendingFrames | None] = field(default_factory=dict)
    searches: dict[str, bool | None] = field(default_factory=dict)
    scored_frames: dict[int, bool | None] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __or__(self, other_change: Change) -> Change:
        return Change(**{name: entries | getattr(other_change, name) for name, entries in vars(self).items()})

    def __ior__(self, other_change: Change) -> Self:
        self.update_entries(other_change)
        return self

    @property
    def has_only_segmentations(self) -> bool:
        """Whether every table but `segmentations` is unchanged."""
        return not replace(self, segmentations={})

    def update_entries(self, other_change: Change) -> None:
        """Add the entries of `other_change`, which replace those with the same keys."""
        for name, entries in vars(self).items():
            entries.update(getattr(other_change, name))

    def add_missing_entries(self, other_change: Change) -> None:
        """Add the entries of `other_change` whose keys this change does not have."""
        for name, entries in vars(self).items():
            for key, value in getattr(other_change, name).items():
                entries.setdefault(key, value)

    def apply_to(self, state: ProjectState) -> Change:
        """Write the entries to `state`.

        Parameters
        ----------
        state : ProjectState
            Modified in place.

        Returns
        -------
        Change
            The inverse: applying it restores the previous entries.
        """
        return Change(
            seeds=_write_entries(state.seeds, self.seeds),
            segmentations=_write_entries(state.segmentations, self.segmentations),
            rejected_seeds=_write_entries(state.rejected_seeds, self.rejected_seeds),
            references=_write_entries(state.references, self.references),
            exclusions=_write_entries(state.exclusions, self.exclusions),
            drawn_shafts=_write_entries(state.drawn_shafts, self.drawn_shafts),
            trees=_write_entries(state.trees, self.trees),
            added_shafts=_write_entries(state.added_shafts, self.added_shafts),
            landmarks=_write_entries(state.landmarks, self.landmarks),
            experiments=_write_entries(state.experiments, self.experiments),
            stretches=_write_entries(state.stretches, self.stretches),
            classes=_write_entries(state.classes, self.classes),
            pending=_write_entries(state.pending, self.pending),
            searches=_write_entries(state.searches, self.searches),
            scored_frames=_write_entries(state.scored_frames, self.scored_frames),
        )


def _write_entries[Key, Value](table: dict[Key, Value], entries: Mapping[Key, Value | None]) -> dict[Key, Value | None]:
    """Write `entries` to the end of `table`, deleting those that are None. Return the previous values."""
    previous_values: dict[Key, Value | None] = {}
    for key, value in entries.items():
        previous_values[key] = table.pop(key, None)
        if value is not None:
            table[key] = value
    return previous_values
