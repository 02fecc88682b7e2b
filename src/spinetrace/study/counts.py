"""Counts and survival of a study's units, from the state of each spine at each of the study's time points."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from spinetrace.analysis.counting import select_counted_rows
from spinetrace.analysis.survival import compute_survival
from spinetrace.analysis.turnover import STATE_VALUES, count_spines, get_rate_terms
from spinetrace.core.numerics.compiled import Array

UNIT_KEYS = ["group", "unit"]
"""The columns that together identify an experimental unit."""
_COUNT_COLUMNS = ["present", "observed_length", "before", "after", "gained", "lost", "interval"]


@dataclass(frozen=True, eq=False)
class DendriteStates:
    """The counted spines of one dendrite of one series.

    Attributes
    ----------
    series, group, unit, time_unit : str
        The series that the dendrite is in, its labels in the design, and the unit of its time points.
    states : DataFrame
        A row for each spine and a column for each time point: 1 for present, 0 for absent, NaN for not observed.
    length : float
        In µm.
    gains_sought : bool
        Whether new spines were searched for, so that a gain rate is defined.
    has_sessions : bool
        Whether each time point is an imaging session.
    """

    series: str
    group: str
    unit: str
    time_unit: str
    states: pd.DataFrame
    length: float
    gains_sought: bool
    has_sessions: bool

    def select_times(self, times: Array) -> Self:
        """Return the states at those of `times` that the dendrite has."""
        return replace(self, states=self.states.loc[:, self.states.columns.isin(times)])


def collect_states(tables: Mapping[str, pd.DataFrame]) -> list[DendriteStates]:
    """Return the states of every dendrite.

    The frames of one session, or of one time point, are one observation: a spine that is present in any is present.

    Parameters
    ----------
    tables : mapping of str to DataFrame
        From `join_design_and_times`. Without a table "turnover", the result is empty.
    """
    if "turnover" not in tables:
        return []
    measurements = select_counted_rows(tables["measurements"]).reindex(
        columns=["series", "dendrite", "spine", "count_time", "state"]
    )
    measurements["state"] = measurements.state.map(STATE_VALUES).astype(float)
    measurements_by_dendrite = dict(list(measurements.groupby(_get_dendrite_keys(measurements))))
    dendrites = []
    for key, frames in tables["turnover"].groupby(_get_dendrite_keys(tables["turnover"])):
        dendrite_rows = measurements_by_dendrite.get(key, measurements[:0])
        states = dendrite_rows.groupby(["spine", "count_time"]).state.max().unstack()
        first_frame = frames.iloc[0]
        dendrites.append(
            DendriteStates(
                series=first_frame.series,
                group=first_frame.group,
                unit=first_frame.unit,
                time_unit=first_frame.time_unit,
                states=states.reindex(columns=frames.count_time.unique()),
                length=float(frames.length.astype(float).iloc[0]),
                gains_sought=bool(first_frame.gains_sought),
                has_sessions=bool(first_frame.has_sessions),
            )
        )
    return dendrites


def count_dendrites(dendrites: list[DendriteStates]) -> pd.DataFrame:
    """Count the spines that are present, gained and lost on each dendrite at each time point.

    Parameters
    ----------
    dendrites : list of DendriteStates

    Returns
    -------
    DataFrame
        The columns of `count_spines`, with series, group, unit, time, time_unit, and the interval since the dendrite
        was last observed.
    """
    tables = []
    for dendrite in dendrites:
        times = dendrite.states.columns.to_numpy(float)
        is_later_session = (np.arange(len(times)) > 0) & dendrite.has_sessions
        counts = count_spines(dendrite.states.to_numpy(float), dendrite.length, dendrite.gains_sought, is_later_session)
        keys = {name: getattr(dendrite, name) for name in ("series", "time_unit", *UNIT_KEYS)}
        counts = counts.assign(**keys, time=times)
        tables.append(counts.assign(interval=counts.time[counts.present.notna()].diff()))
    if not tables:
        return pd.DataFrame(columns=["series", "time_unit", "time", *UNIT_KEYS, *_COUNT_COLUMNS])
    return pd.concat(tables, ignore_index=True)


def pool_rates(counts: pd.DataFrame, keys: list[str]) -> Iterator[pd.DataFrame]:
    """Compute each unit's density and rates. Counts are summed before division, so a short dendrite has little weight.

    Parameters
    ----------
    counts : DataFrame
        From `count_dendrites`.
    keys : list of str
        Further columns whose values are pooled separately, such as time.

    Yields
    ------
    DataFrame
        For each measure: `keys`, group, unit, measure, value, n_series, and the weighted mean interval.
    """
    if not len(counts):
        return
    for measure, (numerator, denominator) in get_rate_terms(counts).items():
        terms = counts.assign(numerator=numerator, denominator=denominator, exposure=denominator * counts.interval)
        by_unit = terms[denominator.notna()].groupby([*keys, *UNIT_KEYS])
        sums = by_unit[["numerator", "denominator", "exposure"]].sum()
        sums["denominator"] = sums.denominator.where(sums.denominator > 0)
        columns = {
            "measure": measure,
            "value": sums.numerator / sums.denominator,
            "n_series": by_unit.series.nunique(),
            "interval": np.nan if measure == "density" else sums.exposure / sums.denominator,
        }
        yield pd.DataFrame(columns).reset_index()


def pool_survival(dendrites: list[DendriteStates]) -> pd.DataFrame:
    """Estimate the survival of the spines that are present at the first time point, pooling each unit's spines.

    Parameters
    ----------
    dendrites : list of DendriteStates

    Returns
    -------
    DataFrame
        Columns time_unit, group, unit, time, value (the surviving fraction), n_series and measure.
    """
    by_unit: dict[tuple[str, str, str], list[DendriteStates]] = {}
    for dendrite in dendrites:
        by_unit.setdefault((dendrite.time_unit, dendrite.group, dendrite.unit), []).append(dendrite)
    rows = []
    for key, members in by_unit.items():
        cohorts = [member.states[member.states.iloc[:, 0] == 1] for member in members]
        states = pd.concat(cohorts).sort_index(axis=1)
        # Series start at different times from a stimulus. Each cohort enters at the unit's first time point.
        states.iloc[:, 0] = 1.0
        observed = pd.concat([member.states.notna().any().rename(member.series) for member in members], axis=1)
        series_counts = observed.eq(True).T.groupby(level=0).any().sum()
        survival = compute_survival(states.to_numpy(float))[2]
        rows += [(*key, *row) for row in zip(states.columns, survival, series_counts[states.columns], strict=True)]
    table = pd.DataFrame(rows, columns=["time_unit", *UNIT_KEYS, "time", "value", "n_series"])
    return table.assign(measure="survival").dropna(subset="value")


def _get_dendrite_keys(table: pd.DataFrame) -> list[pd.Series]:
    """Return the keys that group `table` by dendrite. Spines on no dendrite are grouped under -1."""
    return [table.series, table.dendrite.astype(float).fillna(-1)]
