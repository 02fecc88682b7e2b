"""Rates and survival of a dendrite, an animal and a group, against a direct count."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import stats

from spinetrace.analysis.fates import TimeAxis, build_cohort_survival_table
from spinetrace.analysis.sessions import get_session_days
from spinetrace.analysis.survival import estimate_survival
from spinetrace.analysis.turnover import build_turnover_tables
from spinetrace.study.comparisons import compute_comparisons
from spinetrace.study.group_plots import list_group_plots, make_group_plot
from spinetrace.study.summaries import compute_summaries

STATES = {"P": "present", "A": "absent", "U": "unobservable"}
DENDRITE_LENGTH_UM = 10.0


def build_measurements(histories):
    """Each history is one spine's states, as letters."""
    rows = [
        (spine, frame, STATES[letter], float(letter == "P"))
        for spine, history in enumerate(histories, 1)
        for frame, letter in enumerate(history)
    ]
    return pd.DataFrame(rows, columns=["spine", "frame", "state", "presence"]).assign(dendrite=1, volume=1.0)


def count_dendrite(histories, **options):
    return build_turnover_tables(
        build_measurements(histories), len(histories[0]), {1: DENDRITE_LENGTH_UM}, has_chosen_segments=True, **options
    )


def build_study(*series):
    """Each series is (group, animal, days, histories). With days=None it has no times."""
    measurements = []
    rates = []
    for index, (_, _, days, histories) in enumerate(series):
        table = build_measurements(histories).assign(series=f"s{index}")
        table["seconds"] = np.nan if days is None else 86400 * np.array(days)[table.frame]
        measurements.append(table)
        rates.append(count_dendrite(histories)[0].assign(series=f"s{index}"))
    design = pd.DataFrame([(group, animal) for group, animal, _, _ in series], columns=["group", "unit"]).rename(
        index="s{}".format
    )
    design = design.assign(cell=design.index, individual=design.groupby(["group", "unit"]).ngroup())
    tables = {"measurements": measurements, "turnover": rates}
    return {name: pd.concat(series_tables, ignore_index=True) for name, series_tables in tables.items()}, design


def get_time_course(table, measure, column="value"):
    return table[table.measure == measure].set_index("time")[column].to_dict()


def compare_groups(*series):
    return compute_comparisons(*build_study(*series), "animal")["comparisons"].set_index("measure")


def count_changes(histories, frame):
    """Return the previous, gained and lost spine counts, comparing `frame` with the last observed state."""
    pairs = [history[:frame].replace("U", "")[-1:] + history[frame] for history in histories]
    return pairs.count("PP") + pairs.count("PA"), pairs.count("AP"), pairs.count("PA")


def count_survivors(histories, frame):
    """Return the surviving fraction of the first frame's spines, or None if the state of one is unknown."""
    cohort = [history for history in histories if history[0] == "P"]
    lost_count = sum("A" in history[: frame + 1] for history in cohort)
    surviving_count = sum("P" in history.partition("A")[0][frame:] for history in cohort)
    return surviving_count / len(cohort) if cohort and lost_count + surviving_count == len(cohort) else None


HISTORIES = st.lists(st.text("PPPAU", min_size=4, max_size=4), min_size=1, max_size=8)


@settings(max_examples=60)
@given(HISTORIES)
def test_dendrite_matches_direct_count(histories):
    rates, curve = count_dendrite(histories)
    assert curve.survival.dropna().is_monotonic_decreasing
    for frame in range(4):
        previous_count, gained_count, lost_count = count_changes(histories, frame)
        expected = [gained_count / previous_count, lost_count / previous_count] if previous_count else [np.nan, np.nan]
        assert [rates.gain_rate[frame], rates.loss_rate[frame]] == pytest.approx(expected, abs=1e-4, nan_ok=True)
        if (fraction := count_survivors(histories, frame)) is not None:
            assert curve.survival[frame] == pytest.approx(fraction, abs=1e-4)


@settings(max_examples=12)
@example(["AAAP"], ["AAPA"], set(), 1)
@given(HISTORIES, HISTORIES, st.sets(st.integers(1, 3), max_size=2), st.integers(1, 3))
def test_animal_matches_direct_count_with_skipped_days_and_repeated_frames(
    first_histories, second_histories, skipped_frames, repeat_count
):
    frames = [frame for frame in range(4) if frame not in skipped_frames]
    days = [4 * frame + 0.1 * (frame % 2) + 0.01 * repeat for frame in frames for repeat in range(repeat_count)]
    imaged = ["".join(history[frame] * repeat_count for frame in frames) for history in second_histories]
    study = build_study(("wt", "m1", [0, 4, 8, 12], first_histories), ("wt", "m1", days, imaged))
    units = compute_summaries(*study)["summary-units"]
    censored_histories = [
        "".join("U" if frame in skipped_frames else letter for frame, letter in enumerate(history))
        for history in second_histories
    ]
    pooled = first_histories + censored_histories
    for frame in range(4):
        previous_count, gained_count, lost_count = count_changes(pooled, frame)
        for measure, count in (("gain_rate", gained_count), ("loss_rate", lost_count)):
            expected = pytest.approx(count / previous_count, abs=1e-5) if previous_count else None
            assert get_time_course(units, measure).get(4 * frame) == expected
        if (fraction := count_survivors(pooled, frame)) is not None:
            assert get_time_course(units, "survival")[4 * frame] == pytest.approx(fraction, abs=1e-5)


def test_counts_are_pooled_within_an_animal_and_aligned_by_day():
    """A fragment that loses its one spine, beside a dendrite that loses 2 of 99. Another animal skipped day 4."""
    study = build_study(
        ("all", "a", [0, 4.1], ["PP"] * 97 + ["PA"] * 2),
        ("all", "a", [0, 3.8], ["PA"]),
        ("all", "b", [0, 8], ["PP", "PA"] * 5),
    )
    units = compute_summaries(*study)["summary-units"].set_index(["measure", "unit", "time"]).sort_index()
    assert units.value["loss_rate"].to_dict() == {("a", 4): 0.03, ("b", 8): 0.5}
    assert units.interval["loss_rate"].tolist() == [4, 8]
    assert units.value["survival", "a", 4] == 0.97
    assert units.value["density", "a", 0] == 100 / (2 * DENDRITE_LENGTH_UM)


def test_survival_equals_kaplan_meier_for_right_censored_spines():
    rng = np.random.default_rng(0)
    loss_times, end_times = rng.integers(1, 12, (2, 200))
    is_lost = loss_times <= end_times
    sample = stats.CensoredData(uncensored=loss_times[is_lost], right=end_times[~is_lost])
    survival = estimate_survival(np.where(is_lost, loss_times - 1, end_times), np.where(is_lost, loss_times, 12), 12)
    assert survival == pytest.approx(stats.ecdf(sample).sf.evaluate(np.arange(12)), abs=1e-7)


def test_unobserved_frame_is_empty():
    rates, curve = count_dendrite(["PUPU", "PUAU", "AUPU"])
    assert rates.loc[[1, 3], ["present", "density", "gained", "lost", "loss_rate"]].isna().all(axis=None)
    assert rates.loc[2, ["before", "gained", "lost"]].tolist() == [2, 1, 1]
    assert curve.survival.tolist() == pytest.approx([1, np.nan, 0.5, np.nan], nan_ok=True)


def test_density_of_later_sessions_is_empty_if_gains_were_not_sought():
    rates, _ = count_dendrite(["PPP", "PPA"], gains_sought=False, session_starts=frozenset({2}))
    assert rates.density.tolist() == pytest.approx([0.2, 0.2, np.nan], nan_ok=True)


def test_cohort_survival_counts_spines_that_were_unobservable_between():
    measurements = build_measurements(["APAA", "APPP", "APUA", "APUP"])
    curves = build_cohort_survival_table(measurements, TimeAxis(np.arange(4) * 4.0, "days", 8))
    assert curves[curves.cohort == "new"].survival.iloc[-1] == 0.5


@pytest.mark.parametrize(
    ("hours", "expected"),
    [([0, 0.1, 95, 95.1, 190], [0, 0, 4, 4, 8]), ([0, 35.9, 36.1], [0, 1, 1]), ([0, 15, 30], None), ([0, 6, 48], None)],
)
def test_session_days_are_defined_only_if_distinct(hours, expected):
    days = get_session_days(60 * np.array(hours))
    assert (None if days is None else days.tolist()) == expected


def test_group_survival_does_not_increase_when_an_animal_drops_out():
    study = build_study(("wt", "m1", [0, 4], ["PA", "PA", "PA", "PP"]), ("wt", "m2", [0, 4, 8], ["PPP"] * 4 + ["PPA"]))
    assert get_time_course(compute_summaries(*study)["summary"], "survival", "mean") == {0: 1, 4: 0.625, 8: 0.5}


def test_survival_curves_differ_where_final_survival_does_not():
    """Both groups lose the same spines, one by day 4 and one by day 12. A seventh animal drops out."""
    series = [
        (group, f"m{count}", [0, 4, 8, 12], ["PPPP"] * count + [loss] * 5)
        for group, loss in (("early", "PAAA"), ("late", "PPPA"))
        for count in (4, 5, 6)
    ]
    table = compare_groups(*series, ("late", "dropout", [0, 4], ["PP"]))
    assert table.loc["survival", ["time", "difference", "versus_n_units"]].tolist() == [12, 0, 3]
    curve = table.loc["survival_curve"]
    lost_fraction = np.mean([5 / 9, 5 / 10, 5 / 11])
    assert [curve["mean"], curve.versus_mean] == pytest.approx(1 - lost_fraction * np.array([10, 2]) / 12, abs=1e-5)
    assert curve.p_adjusted == curve.p < 0.001
    assert "1 with no value" in curve.note


def test_groups_imaged_at_different_intervals_are_compared_on_shared_days():
    frequent = [("a", f"m{count}", [0, 2, 4], ["PPP"] * count + ["PAA", "PPA"]) for count in (4, 5, 6)]
    sparse = [("b", f"m{count}", [0, 4], ["PP"] * count + ["PA", "PA"]) for count in (4, 5, 6)]
    assert compare_groups(*frequent, *sparse).loc["loss_rate", ["difference", "p"]].tolist() == [0, 1]
    unmatched = [(group, animal, [0, 7], histories) for group, animal, _, histories in sparse]
    row = compare_groups(*frequent, *unmatched).loc["loss_rate"]
    assert np.isnan(row.p)
    assert "different intervals (2 and 7)" in row.note


def test_rates_per_frame_are_not_pooled_with_rates_per_day(caplog):
    series = [
        (group, f"{days}{count}", days, ["PP"] * count + ["PA"] * loss_count)
        for group in "ab"
        for days, loss_count in ((None, 0), ([0, 4], 4))
        for count in (3, 4, 5)
    ]
    study = build_study(*series)
    tables = compute_summaries(*study) | compute_comparisons(*study, "animal")
    rows = tables["comparisons"].query("measure == 'loss_rate'").set_index("time_unit")
    assert rows["mean"].to_dict() == pytest.approx({"frame": 0, "day": np.mean([4 / 7, 4 / 8, 4 / 9])}, abs=1e-5)
    assert "no times for s0, s1, s2, s6" in caplog.text
    assert {"loss_rate-day", "loss_rate-frame", "survival_curve-day"} <= set(list_group_plots(tables))
    with make_group_plot(tables, "loss_rate-day").open_figure() as figure:
        assert [len(line.get_xdata()) for line in figure.axes[0].lines if line.get_marker() == "o"] == [3, 3]
