"""Gains, losses and density. Each observation of a spine is compared with its previous observation.

A state array is (spines, times) float: 1 for present, 0 for absent and NaN for not observed.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import betaincinv

from spinetrace.analysis.survival import compute_survival
from spinetrace.core.numerics.compiled import Array

_UNCHECKED_HEAD_PROBABILITY = 0.5  # of an event whose absence the user set: half of such heads were not marked
STATE_VALUES = {"present": 1.0, "absent": 0.0}
_TURNOVER_COLUMNS = (
    "dendrite frame length present unobservable density before after gained lost gain_rate loss_rate turnover "
    "gain_rate_low gain_rate_high loss_rate_low loss_rate_high turnover_low turnover_high gains_sought "
    "gained_checked lost_checked"
)
_SURVIVAL_COLUMNS = "dendrite frame at_risk lost survival"
_INTERVAL_QUANTILES = np.array([[0.025], [0.975]])


def build_events_table(measurements: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each gain and loss.

    Parameters
    ----------
    measurements : DataFrame
        The counted rows of the measurements table.

    Returns
    -------
    DataFrame
        The columns are dendrite, spine, frame, since, event, probability and checked. The event occurred after the
        frame `since`, and was first observed in `frame`. It is checked if the user fixed the states of both frames.
    """
    observed_rows = measurements[measurements.state.isin(["present", "absent"])]
    observed_rows = observed_rows.assign(is_fixed=observed_rows.reindex(columns=["edited"]).edited.notna())
    previous_rows = observed_rows.groupby("spine")[["frame", "state", "is_fixed"]].shift()
    table = observed_rows[["dendrite", "spine", "frame"]].assign(
        since=previous_rows.frame,
        event=np.where(observed_rows.state == "present", "gain", "loss"),
        probability=_compute_change_probabilities(measurements).abs().round(3),
        checked=observed_rows.is_fixed & previous_rows.is_fixed.eq(True),
    )
    is_event = previous_rows.state.notna() & (previous_rows.state != observed_rows.state)
    return table[is_event].astype({"since": int, "dendrite": "Int64"}).reset_index(drop=True)


def _compute_change_probabilities(measurements: pd.DataFrame) -> pd.Series:
    """Return, for each present or absent row, the probability of a gain (> 0) or a loss (< 0) since the previous one.

    An event between imaging sessions has a calibrated probability, on its absent row. Otherwise the probability is
    the change in `presence`, since a lost spine rarely reappears.
    """
    observed_rows = measurements[measurements.state.isin(["present", "absent"])]
    values = observed_rows.reindex(columns=["presence", "event_probability"])
    values["is_present"] = (observed_rows.state == "present").astype(float)
    previous = values.groupby(observed_rows.spine).shift()
    is_fixed = observed_rows.reindex(columns=["edited"]).edited.notna()
    was_fixed = is_fixed.groupby(observed_rows.spine).shift(fill_value=False)
    directions = values.is_present - previous.is_present
    calibrated = values.event_probability.where(directions < 0, previous.event_probability.where(directions > 0))
    if "event_probability" in measurements:
        is_head_unchecked = (directions > 0) & ~is_fixed & was_fixed | (directions < 0) & is_fixed & ~was_fixed
        calibrated = calibrated.mask(is_head_unchecked, _UNCHECKED_HEAD_PROBABILITY)
    changes: pd.Series = (directions * calibrated).fillna(values.presence - previous.presence)
    return changes


def count_spines(states: Array, length: float, gains_sought: bool, is_later_session: Array) -> pd.DataFrame:
    """Count the spines of one dendrite at each time. A count that was not observed is NaN.

    Parameters
    ----------
    states : (spines, times) float
        The state array.
    length : float
        Length of the dendrite, in µm.
    gains_sought : bool
        Whether new spines were searched for. If not, the gains are unknown, and so is the density in later sessions.
    is_later_session : (times,) bool
        Whether each time is after the first imaging session.

    Returns
    -------
    DataFrame
        A row for each time, with present, unobservable, observed_length (µm), before, after, gained and lost. The
        counts of several dendrites can be concatenated and pooled: see `get_rate_terms`.
    """
    previous = _get_previous_values(states)
    is_observed = np.isfinite(states)
    is_comparable = is_observed & np.isfinite(previous)
    observed_fraction = is_observed.mean(0) if len(states) else np.ones(states.shape[1])
    has_comparison = is_comparable.any(0) if len(states) else np.arange(states.shape[1]) > 0
    was_present = is_comparable & (previous == 1)
    is_present = is_comparable & (states == 1)
    changes = {
        "before": was_present,
        "after": is_present,
        "gained": is_present & ~was_present,
        "lost": was_present & ~is_present,
    }
    counts = {name: np.where(has_comparison, flags.sum(0), np.nan) for name, flags in changes.items()}
    counts["present"] = np.where(observed_fraction > 0, (states == 1).sum(0), np.nan)
    counts["unobservable"] = (~is_observed).sum(0)
    counts["observed_length"] = length * observed_fraction
    if not gains_sought:
        counts["gained"][:] = np.nan
        counts["observed_length"][is_later_session] = np.nan
    return pd.DataFrame(counts)


def get_rate_terms(counts: pd.DataFrame) -> dict[str, tuple[pd.Series, pd.Series]]:
    """Return the numerator and the denominator of each rate, by the rate's name.

    Both are NaN where the rate is unknown. A pooled rate is the sum of numerators over the sum of denominators.

    Parameters
    ----------
    counts : DataFrame
        Rows from `count_spines`.
    """
    terms = {
        "density": (counts.present, counts.observed_length),
        "gain_rate": (counts.gained, counts.before),
        "loss_rate": (counts.lost, counts.before),
        "turnover": (counts.gained + counts.lost, counts.before + counts.after),
    }
    return {
        name: (numerator.where(denominator.notna()), denominator.where(numerator.notna()))
        for name, (numerator, denominator) in terms.items()
    }


def build_turnover_tables(
    measurements: pd.DataFrame,
    frame_count: int,
    lengths_um: Mapping[Any, float],
    *,
    gains_sought: bool = True,
    has_chosen_segments: bool = False,
    session_starts: frozenset[int] = frozenset(),
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Compute the density, turnover and survival of each dendrite in each frame.

    Parameters
    ----------
    measurements : DataFrame
        The counted rows of the measurements table, ordered by spine and then by frame.
    frame_count : int
        The number of frames in the series.
    lengths_um : mapping
        The length of each shaft or dendritic segment, by dendrite number.
    gains_sought : bool
        Whether new spines were searched for. See `count_spines`.
    has_chosen_segments : bool
        Whether `lengths_um` are of segments that the user chose. These count in full, even with no spine. Otherwise
        only the extent of a shaft that has marked spines counts.
    session_starts : frozenset of int
        The first frame of each imaging session after the first.

    Returns
    -------
    rates : DataFrame
        The counts, and the rates with their 95% intervals.
    survival : DataFrame
        The survival of the spines that are present in the first frame.
    """
    rate_tables = []
    survival_tables = []
    frame_indices = np.arange(frame_count)
    is_later_session = frame_indices >= min(session_starts, default=frame_count)
    segment_tables = [
        (dendrite, measurements[measurements.dendrite == dendrite]) for dendrite in lengths_um if has_chosen_segments
    ]
    for dendrite, table in segment_tables or measurements.groupby("dendrite", dropna=False):
        states = table.state.map(STATE_VALUES).to_numpy(float).reshape(-1, frame_count)
        changes = _compute_change_probabilities(table).reindex(table.index).fillna(0)
        length_um = lengths_um.get(dendrite, np.nan)
        if not has_chosen_segments:
            length_um = _estimate_marked_length(table.position.dropna().unique(), length_um)
        counts = count_spines(states, length_um, gains_sought, is_later_session)
        keys = {"dendrite": dendrite, "frame": frame_indices}
        rates = _compute_rates(counts, changes.to_numpy(float).reshape(-1, frame_count))
        checked_counts = _count_checked_events(table, counts)
        rate_tables.append(
            counts.assign(**keys, **rates, **checked_counts, length=length_um, gains_sought=gains_sought)
        )
        at_risk, lost, survival = compute_survival(states)
        survival_tables.append(pd.DataFrame(keys | {"at_risk": at_risk, "lost": lost, "survival": survival}))
    integer_types = dict.fromkeys(
        ("dendrite", "present", "before", "after", "gained", "lost", "gained_checked", "lost_checked"), "Int64"
    )
    return (
        _concatenate_tables(rate_tables, _TURNOVER_COLUMNS).astype(integer_types).round(4),
        _concatenate_tables(survival_tables, _SURVIVAL_COLUMNS).astype({"dendrite": "Int64"}).round(4),
    )


def _count_checked_events(measurements: pd.DataFrame, counts: pd.DataFrame) -> dict[str, pd.Series]:
    """Return the numbers of checked gains and losses in each frame. They are NaN where those of `counts` are."""
    events = build_events_table(measurements)
    checked_counts = {}
    for event, column in (("gain", "gained"), ("loss", "lost")):
        frames = events.frame[events.checked & (events.event == event)].to_numpy(int)
        frame_counts = pd.Series(np.bincount(frames, minlength=len(counts)))
        checked_counts[f"{column}_checked"] = frame_counts.where(counts[column].notna())
    return checked_counts


def _concatenate_tables(tables: list[pd.DataFrame], columns: str) -> pd.DataFrame:
    return pd.concat(tables, ignore_index=True)[columns.split()] if tables else pd.DataFrame(columns=columns.split())


def _get_previous_values(values: Array) -> Array:
    """Return the last value that is not NaN before each time, for `values` of shape (spines, times)."""
    return pd.DataFrame(values).ffill(axis=1).shift(axis=1).to_numpy(float)


def _compute_rates(counts: pd.DataFrame, changes: Array) -> dict[str, Array]:
    """Return each rate and its 95% interval. `changes` (spines, times) are signed event probabilities."""
    terms = get_rate_terms(counts)
    rates = {name: (count / total.where(total > 0)).to_numpy() for name, (count, total) in terms.items()}
    gain_variance, loss_variance = (
        (probabilities * (1 - probabilities)).sum(0) for probabilities in (changes.clip(0), (-changes).clip(0))
    )
    # Gains can outnumber the previous spines, so gain_rate is the odds of a proportion.
    proportion = _compute_interval(
        counts.gained, (counts.before + counts.gained).where(counts.before > 0), gain_variance
    )
    intervals = {
        "gain_rate": proportion / (1 - proportion),
        "loss_rate": _compute_interval(*terms["loss_rate"], loss_variance),
        "turnover": _compute_interval(*terms["turnover"], gain_variance + loss_variance),
    }
    for name, (low, high) in intervals.items():
        rates |= {f"{name}_low": low, f"{name}_high": high}
    return rates


def _compute_interval(counts: pd.Series, totals: pd.Series, count_variance: Array) -> Array:
    """Return Jeffreys intervals, (2, times). `count_variance`, from uncertain states, lowers the sample size."""
    count = counts.to_numpy()
    total = totals.where(totals > 0).to_numpy()
    sampling_variance = (count + 0.5) * (total - count + 0.5) / (total + 1)
    scale = sampling_variance / (sampling_variance + count_variance)
    bounds = betaincinv(scale * count + 0.5, scale * (total - count) + 0.5, _INTERVAL_QUANTILES)
    return np.where(np.isfinite(bounds) & [count == 0, count == total], [[0], [1]], bounds)


def _estimate_marked_length(positions_um: Array, shaft_length_um: float) -> float:
    """Return the extent of the marked spines along a shaft in µm, plus one mean spacing at each end."""
    if len(positions_um) < 2:
        return shaft_length_um
    mean_spacing_um = np.ptp(positions_um) / (len(positions_um) - 1)
    return float(
        min(positions_um.max() + mean_spacing_um, shaft_length_um) - max(positions_um.min() - mean_spacing_um, 0)
    )
