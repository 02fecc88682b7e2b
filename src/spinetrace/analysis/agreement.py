"""Agreement between two scorers of one image, on spines, on links between days, and on gains and losses."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from spinetrace.analysis.mark_matching import (
    MatchCriteria,
    find_candidate_pairs,
    match_marks,
    restrict_to_scored_region,
    solve_assignment,
)
from spinetrace.analysis.scoring import UNSCORED, Scoring
from spinetrace.core.errors import InputError
from spinetrace.core.messages import Option
from spinetrace.core.numerics.compiled import Array

_SCORERS = ("a", "b")
_MAX_LISTED_FRAMES = 12  # in the summary


@dataclass(frozen=True, eq=False)
class Agreement:
    """The comparison of scorer B with scorer A, the reference. Positions are in pixels and slices.

    Attributes
    ----------
    scores : DataFrame
        Indexed by measure: spines, links, identities, gains, losses and events. The columns are the counts `a`, `b`,
        `both` and `neither`, then `precision` (both / b), `recall` (both / a), `f1` and `kappa`. Undefined is NaN.
    matches : DataFrame
        The matched marks: frame, spine_a, spine_b and distance (lateral, in µm).
    spines, links, events : DataFrame
        The disagreements: what only the scorer in the column `scorer` reports.
    outside : DataFrame
        The first mark of each spine that is not compared, because the other scorer did not score its region.
    names : tuple of str
        Of A and B.
    notes : list of str
        Sentences on what was not compared.
    """

    scores: pd.DataFrame
    matches: pd.DataFrame
    spines: pd.DataFrame
    links: pd.DataFrame
    events: pd.DataFrame
    outside: pd.DataFrame
    names: tuple[str, str]
    notes: list[str]

    def format_summary(self) -> str:
        """Return the scorers' names, the table of scores and the notes, for a fixed-width font."""
        table = self.scores.rename_axis(None).rename(columns={"a": "A", "b": "B", "f1": "F1"})
        lines = [
            f"A, the reference: {self.names[0]}",
            f"B: {self.names[1]}",
            "",
            table.to_string(float_format="{:.2f}".format, na_rep="-", col_space=6),
            "",
            *self.notes,
        ]
        return "\n".join(lines)


class _Observations(NamedTuple):
    """One scorer's part of the comparison.

    Attributes
    ----------
    states : DataFrame
        The state of each compared spine (rows) in each compared frame (columns).
    marks : DataFrame
        The rows of the present cells.
    transitions : DataFrame
        From `_list_transitions`.
    """

    states: pd.DataFrame
    marks: pd.DataFrame
    transitions: pd.DataFrame


def compute_agreement(scoring_a: Scoring, scoring_b: Scoring, criteria: MatchCriteria) -> Agreement:
    """Compare two scorings, in the frames and the region that both cover.

    Parameters
    ----------
    scoring_a, scoring_b : Scoring
        Of one image. A is the reference for precision and recall.
    criteria : MatchCriteria
        The calibration and the tolerances.

    Raises
    ------
    InputError
        If they have no frame or no region in common.
    """
    names = scoring_a.name, scoring_b.name
    frames = sorted(scoring_a.scored_frames & scoring_b.scored_frames)
    skipped_frames = sorted(scoring_a.scored_frames ^ scoring_b.scored_frames)
    scorings = [scoring.select_frames(frames) for scoring in (scoring_a, scoring_b)]
    if not all(scoring.present_marks.spine.any() for scoring in scorings):
        raise InputError(f"{names[0]} and {names[1]} have no frame in which both mark a spine. Frames count from 0.")
    all_states = [scoring.build_state_table(frames, criteria.pixel_sizes_um) for scoring in scorings]
    observations = []
    outside_marks = []
    for index, other_index in ((0, 1), (1, 0)):
        states = restrict_to_scored_region(
            scorings[index], all_states[index], scorings[other_index], all_states[other_index], criteria
        )
        if states.empty:
            raise InputError(
                t"No spine of {names[index]} is in the region that {names[other_index]} scored. "
                t"Check that both are of one image and one dendrite, or raise {Option('margin')}."
            )
        marks = scorings[index].present_marks.sort_values(["spine", "frame"])
        outside_marks.append(marks[marks.spine.isin(all_states[index].index.difference(states.index))])
        marks = marks[_get_states(states, marks.spine, marks.frame) == "present"]
        observations.append(_Observations(states, marks, _list_transitions(states, marks)))
    first, second = observations
    matches = match_marks(first.marks, second.marks, criteria)
    kinds = ["gain", "loss"] if scoring_a.gains_sought and scoring_b.gains_sought else ["loss"]
    spines, links, events = _mark_agreements(observations, matches, kinds, criteria)
    outside = _concatenate_scorers([marks.drop_duplicates("spine") for marks in outside_marks]).drop(columns="state")

    notes = []
    if len(matches):
        notes.append(f"Matched marks are a median of {matches.distance.median():.2f} µm apart.")
    for (scorer, other_scorer), observation in zip((("A", "B"), ("B", "A")), observations, strict=True):
        if outside_count := (outside.scorer == scorer.lower()).sum():
            notes.append(f"Not compared: {outside_count} spines of {scorer} outside the region of {other_scorer}.")
        if unscored_count := (observation.states == UNSCORED).any(axis=1).sum():
            notes.append(f"Not compared: {unscored_count} spines of {scorer} on days when their segment is unscored.")
    if skipped_frames:
        frame_list = ", ".join(map(str, skipped_frames[:_MAX_LISTED_FRAMES]))
        ellipsis = ", …" if len(skipped_frames) > _MAX_LISTED_FRAMES else ""
        notes.append(f"Not compared: frame {frame_list}{ellipsis}, which only one scored.")
    if "gain" not in kinds:
        notes.append("Not compared: gains, since a project follows only the spines of its first frame.")
    scores = _compute_scores(spines, links, events, _count_negatives(first, second, matches), kinds)
    spines, links, events = (
        table[~table.is_agreed].drop(columns="is_agreed").reset_index(drop=True).round(2)
        for table in (spines, links, events)
    )
    return Agreement(scores, matches.round(3), spines, links, events, outside.round(2), names, notes)


def compute_kappa(both: int, only_a: int, only_b: int, neither: int) -> float:
    """Return Cohen's kappa of a 2 × 2 table, or NaN if no unit is negative for both scorers.

    Parameters
    ----------
    both, only_a, only_b, neither : int
        The numbers of units that each combination of scorers calls positive.
    """
    denominator = (both + only_a) * (only_a + neither) + (both + only_b) * (only_b + neither)
    return 2 * (both * neither - only_a * only_b) / denominator if neither and denominator else math.nan


def _get_states(states: pd.DataFrame, spines: pd.Series, frames: pd.Series) -> Array:
    """Return the state of each (spine, frame), or an empty string for a spine that is not in `states`."""
    rows = states.index.get_indexer(pd.Index(spines))
    return np.where(rows >= 0, states.to_numpy()[rows, states.columns.get_indexer(pd.Index(frames))], "")


def _concatenate_scorers(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate a table of A and one of B, with a first column `scorer`."""
    return pd.concat(tables, keys=_SCORERS, names=["scorer"]).reset_index("scorer").reset_index(drop=True)


def _list_transitions(states: pd.DataFrame, marks: pd.DataFrame) -> pd.DataFrame:
    """Return each link, gain and loss between consecutive observations of a spine.

    The columns are spine, since, frame, kind, and the mark_frame, z, y and x of the later present mark.
    """
    cells = states.rename_axis(columns="frame").melt(ignore_index=False, value_name="state").reset_index()
    cells = cells[cells.state.isin(["present", "absent"])].astype({"frame": int}).sort_values(["spine", "frame"])
    previous_cells = cells.groupby("spine").shift()
    is_present = cells.state == "present"
    was_present = previous_cells.state == "present"
    transitions = cells[["spine"]].assign(
        since=previous_cells.frame,
        frame=cells.frame,
        kind=np.select([is_present & was_present, is_present], ["link", "gain"], "loss"),
        mark_frame=cells.frame.where(is_present, previous_cells.frame),
    )
    transitions = transitions[previous_cells.frame.notna() & (is_present | was_present)]
    positions = marks.drop(columns="state").rename(columns={"frame": "mark_frame"})
    return transitions.astype({"since": int, "mark_frame": int}).merge(positions, on=["spine", "mark_frame"])


def _mark_agreements(
    observations: list[_Observations], matches: pd.DataFrame, kinds: list[str], criteria: MatchCriteria
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Return both scorers' marks, links and events, each with the column `is_agreed` and the other scorer's view."""
    event_tables = [item.transitions[item.transitions.kind.isin(kinds)] for item in observations]
    event_pairs = _match_events(event_tables[0], event_tables[1], matches, criteria)
    spine_tables = []
    link_tables = []
    for index, (scorer, other_scorer) in enumerate((_SCORERS, _SCORERS[::-1])):
        other_states = observations[1 - index].states
        partners = matches.set_index([f"spine_{scorer}", "frame"])[f"spine_{other_scorer}"].astype("Int64")
        marks = observations[index].marks.drop(columns="state")
        frame_partners = _get_partners(partners, marks.spine, marks.frame)
        # An unmatched mark is related to the spine that its own spine matches in the nearest earlier or later frame.
        related_spines = frame_partners.groupby(marks.spine).ffill().groupby(marks.spine).bfill()
        related_states = _get_states(other_states, related_spines.fillna(-1), marks.frame)
        spine_tables.append(
            marks.assign(other_spine=related_spines, other_state=related_states, is_agreed=frame_partners.notna())
        )
        transitions = observations[index].transitions
        links = transitions[transitions.kind == "link"].drop(columns=["kind", "mark_frame"])
        links["other_before"] = _get_partners(partners, links.spine, links.since)
        links["other_after"] = _get_partners(partners, links.spine, links.frame)
        links["is_agreed"] = (links.other_before == links.other_after).fillna(False).astype(bool)
        link_tables.append(links)
        events = event_tables[index].rename(columns={"kind": "event"})
        events["other_spine"] = _get_partners(partners, events.spine, events.mark_frame)
        events["other_before"] = _get_states(other_states, events.other_spine.fillna(-1), events.since)
        events["other_after"] = _get_states(other_states, events.other_spine.fillna(-1), events.frame)
        events["is_agreed"] = np.isin(np.arange(len(events)), event_pairs[f"index_{scorer}"])
        event_tables[index] = events.drop(columns="mark_frame")
    return _concatenate_scorers(spine_tables), _concatenate_scorers(link_tables), _concatenate_scorers(event_tables)


def _get_partners(partners: pd.Series, spines: pd.Series, frames: pd.Series) -> pd.Series:
    """Return the other scorer's number for each (spine, frame), or NA if the mark is unmatched."""
    return partners.reindex(pd.MultiIndex.from_arrays([spines, frames])).set_axis(spines.index)


def _match_events(
    events_a: pd.DataFrame, events_b: pd.DataFrame, matches: pd.DataFrame, criteria: MatchCriteria
) -> pd.DataFrame:
    """Match events of one kind, in overlapping intervals, at one position. Return index_a and index_b."""
    near_pairs = find_candidate_pairs(
        events_a.assign(frame=events_a.mark_frame), events_b.assign(frame=events_b.mark_frame), criteria
    )
    table_a, table_b = (
        events.assign(index=np.arange(len(events))).add_suffix(f"_{scorer}")
        for scorer, events in zip(_SCORERS, (events_a, events_b), strict=True)
    )
    # Across an unobservable day the two marks can be in different frames, where drift makes distances meaningless.
    spine_pairs = table_a.merge(matches[["spine_a", "spine_b"]].drop_duplicates()).merge(table_b)
    spine_pairs = spine_pairs[spine_pairs.mark_frame_a != spine_pairs.mark_frame_b].assign(cost=1.0)
    pairs = pd.concat([near_pairs.merge(table_a).merge(table_b), spine_pairs], ignore_index=True)
    pairs = pairs[(pairs.kind_a == pairs.kind_b) & (pairs.since_a < pairs.frame_b) & (pairs.since_b < pairs.frame_a)]
    return solve_assignment(pairs, 3 - pairs.cost)


def _count_negatives(first: _Observations, second: _Observations, matches: pd.DataFrame) -> dict[str, int]:
    """Count the units that neither scorer calls positive, for "spine", "link", "gain", "loss" and "event".

    A site is a pair of corresponding spines, or a spine with no counterpart. The units are the sites in each frame
    for "spine", and otherwise the sites in each interval at either end of which a scorer has them present.
    """
    spine_pairs = matches.groupby(["spine_a", "spine_b"]).size().rename("frame_count").reset_index()
    spine_pairs["index_a"] = first.states.index.get_indexer(pd.Index(spine_pairs.spine_a))
    spine_pairs["index_b"] = second.states.index.get_indexer(pd.Index(spine_pairs.spine_b))
    spine_pairs = solve_assignment(spine_pairs, spine_pairs.frame_count)
    sites_b = len(first.states) + np.arange(len(second.states))
    sites_b[spine_pairs.index_b] = spine_pairs.index_a
    sites = np.union1d(np.arange(len(first.states)), sites_b)
    states = np.stack(
        [
            table.set_axis(index).reindex(sites, fill_value="absent").to_numpy()
            for table, index in ((first.states, np.arange(len(first.states))), (second.states, sites_b))
        ]
    )
    counts = {"spine": int((states == "absent").all(0).sum())}
    # Carrying states over unscored and unobservable frames makes each step an interval between observations.
    is_observed = (states == "present") | (states == "absent")
    last_frames = np.maximum.accumulate(np.where(is_observed, np.arange(states.shape[2]), 0), axis=2)
    previous_states = np.take_along_axis(states, last_frames, axis=2)[..., :-1]
    was_present = previous_states == "present"
    is_present = states[..., 1:] == "present"
    is_comparable = (is_observed[..., 1:] & (was_present | (previous_states == "absent"))).all(0)
    is_unit = is_comparable & (was_present | is_present).any(0)
    positives = {
        "link": was_present & is_present,
        "gain": ~was_present & is_present,
        "loss": was_present & ~is_present,
        "event": was_present != is_present,
    }
    return counts | {kind: int((is_unit & ~is_positive.any(0)).sum()) for kind, is_positive in positives.items()}


def _compute_scores(
    spines: pd.DataFrame, links: pd.DataFrame, events: pd.DataFrame, negative_counts: dict[str, int], kinds: list[str]
) -> pd.DataFrame:
    """Return `Agreement.scores`, from the tables of `_mark_agreements`."""
    measures = {
        "spines": (spines, negative_counts["spine"]),
        "links": (links, negative_counts["link"]),
        "identities": (links.dropna(subset=["other_before", "other_after"]), 0),
        "gains": (events[events.event == "gain"], negative_counts["gain"] if "gain" in kinds else 0),
        "losses": (events[events.event == "loss"], negative_counts["loss"]),
        "events": (events, negative_counts["event" if "gain" in kinds else "loss"]),
    }
    rows = []
    for table, neither in measures.values():
        count_a, count_b = (int((table.scorer == scorer).sum()) for scorer in _SCORERS)
        # A link across a day that one scorer cannot observe may span two links of the other. It counts once.
        both = min(int(table.is_agreed[table.scorer == scorer].sum()) for scorer in _SCORERS)
        rows.append((count_a, count_b, both, neither, compute_kappa(both, count_a - both, count_b - both, neither)))
    scores = pd.DataFrame(rows, pd.Index(measures, name="measure"), ["a", "b", "both", "neither", "kappa"])
    scores.insert(4, "precision", scores.both / scores.b)
    scores.insert(5, "recall", scores.both / scores.a)
    scores.insert(6, "f1", 2 * scores.both / (scores.a + scores.b))
    return scores.round(4)
