import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

from spinetrace.analysis.mixed_model import estimate_unit_means
from spinetrace.study.comparisons import compute_comparisons
from spinetrace.study.design import build_design, resolve_design_columns
from spinetrace.study.group_plots import list_group_plots, make_group_plot
from spinetrace.study.manifest import Manifest
from spinetrace.study.report import render_study_report
from spinetrace.study.summaries import compute_summaries


def make_design(paired=None, **columns):
    sheet = pd.DataFrame(columns).astype(str).rename(index=lambda row: f"s{row}")
    by, unit = resolve_design_columns(list(sheet), (), None)
    return build_design(sheet, Manifest(by=by, unit=unit, paired=paired))


def simulate_volumes(means, spines=6, noise=1.0):
    """Return the tables of one series for each value of `means`, with normally distributed volumes."""
    rng = np.random.default_rng(0)
    rows = [
        (f"s{series}", spine, 0, rng.normal(mean, noise))
        for series, (mean, count) in enumerate(zip(means, np.broadcast_to(spines, len(means)), strict=True))
        for spine in range(count)
    ]
    return {"measurements": pd.DataFrame(rows, columns=["series", "spine", "frame", "volume"])}


def compare_groups(tables, design):
    return compute_comparisons(tables, design, "animal")["comparisons"]


def test_balanced_design_equals_the_t_test_with_holm_adjustment():
    tables = simulate_volumes([1, 3, 2, 5, 7, 6, 2, 4, 9])
    table = compare_groups(tables, make_design(group=[*"aaabbbccc"], animal=range(9)))
    means = tables["measurements"].groupby("series").volume.mean().to_numpy()
    t_test = stats.ttest_ind(means[:3], means[3:6])
    assert (table.group + table.versus_group).tolist() == ["ab", "ac", "bc"]
    assert table.loc[0, ["p", "low", "high"]].tolist() == pytest.approx(
        [t_test.pvalue, *t_test.confidence_interval()], 1e-4
    )
    assert table.p_adjusted[0] == pytest.approx(3 * t_test.pvalue, 1e-4)


def test_outlier_animal_with_many_spines_is_not_significant():
    tables = simulate_volumes([0, 1, -1, 0, 6, -1], spines=[10, 12, 9, 11, 200, 8])
    spines = tables["measurements"].groupby(tables["measurements"].series < "s3").volume
    assert stats.ttest_ind(spines.get_group(True), spines.get_group(False)).pvalue < 1e-9
    row = compare_groups(tables, make_design(group=[*"aaabbb"], animal=range(6))).iloc[0]
    assert row.p > 0.3
    assert row.df == 4


def test_conditions_within_an_animal_are_paired_and_genotypes_are_not():
    tables = simulate_volumes([0, 10, 20, 30, 1, 11, 21, 31], noise=0.2)
    animals = [*"12341234"]
    row = compare_groups(tables, make_design(condition=[*"aaaabbbb"], animal=animals)).iloc[0]
    assert row.design == "paired"
    assert row.p < 0.01
    assert row.difference == pytest.approx(-1, abs=0.2)
    for unpaired_design in (
        make_design(genotype=[*"aaaabbbb"], animal=animals),
        make_design(group=["WT"] * 4 + ["Fmr1 KO"] * 4, animal=animals),
        make_design(False, condition=[*"aaaabbbb"], animal=animals),
    ):
        row = compare_groups(tables, unpaired_design).iloc[0]
        assert row.design == "unpaired"
        assert row.p > 0.5


@pytest.mark.parametrize("animals", [[*"111234"], [*"112345"]])
def test_fewer_than_three_animals_give_no_p_value(animals, caplog):
    row = compare_groups(simulate_volumes([1, 1, 1, 9, 9, 9]), make_design(group=[*"aaabbb"], animal=animals)).iloc[0]
    assert row[["p", "p_adjusted", "low"]].isna().all()
    assert row.difference == pytest.approx(-8, abs=1)
    assert "Fewer than 3 animals" in row.note
    assert f"a has {len(set(animals[:3]))}" in caplog.text


@pytest.fixture
def uncaging_tables():
    """Four series with different stimulus frames and intervals. The volume of spine 1 doubles."""
    rng = np.random.default_rng(0)
    rows = []
    for series, (stimulus_frame, interval_min) in enumerate([(2, 1), (4, 1), (6, 0.5), (3, 1.01)]):
        for frame in range(stimulus_frame + round(3 / interval_min) + 1):
            for spine, role in enumerate(["stimulated", "distant", "distant"], 1):
                change = (frame >= stimulus_frame and spine == 1) + rng.normal(0, 0.01)
                rows.append(
                    (
                        f"s{series}",
                        spine,
                        frame,
                        60 * interval_min * frame,
                        interval_min * (frame - stimulus_frame),
                        role,
                        change,
                    )
                )
    table = pd.DataFrame(rows, columns=["series", "spine", "frame", "seconds", "time", "role", "change"])
    transient_changes = table[table.time >= 0].groupby(["series", "spine", "role"]).change.mean().rename("transient")
    return {
        "measurements": table[["series", "spine", "frame", "seconds"]].assign(volume=1 + table.change),
        "change": table.drop(columns="seconds"),
        "plasticity": transient_changes.reset_index().assign(sustained=np.nan),
    }


def test_series_are_aligned_on_the_stimulus(uncaging_tables):
    summary = compute_summaries(uncaging_tables, make_design(animal=range(4)))["summary"]
    time_course = summary.query("measure == 'change' and role == 'stimulated' and time >= -2.1")
    assert time_course.time.tolist() == pytest.approx([-2, -1, 0, 1, 2, 3], abs=0.05)
    assert time_course["mean"].tolist() == pytest.approx([0, 0, 1, 1, 1, 1], abs=0.03)
    assert set(time_course.n_units) == {4}


def test_stimulated_and_distant_spines_are_compared_plotted_and_reported(uncaging_tables):
    design = make_design(group=["$a_ <b>$"] * 4, animal=range(4))
    tables = compute_summaries(uncaging_tables, design) | compute_comparisons(uncaging_tables, design, "animal")
    (row,) = tables["comparisons"].itertuples()
    assert row.role == "stimulated"
    assert row.versus_role == "distant"
    assert row.design == "paired"
    assert row.df == 3
    assert row.low < 1 < row.high < 1.05
    assert list_group_plots(tables) == ["change-stimulated", "change-distant", "transient", "volume"]
    with make_group_plot(tables, "transient").open_figure() as figure:
        assert [len(line.get_xdata()) for line in figure.axes[0].lines if line.get_marker() == "o"] == [4, 4]
    plots = make_group_plot(tables).encode_figure("svg")
    assert b"$a_ &lt;b&gt;$ (4)" in plots
    page = render_study_report(tables["comparisons"], design, "animal", plots)
    assert "linear mixed model" in page
    assert "<b>" not in page


def test_changes_in_frames_are_not_pooled_with_changes_in_minutes(uncaging_tables):
    measurements = uncaging_tables["measurements"]
    measurements["seconds"] = measurements.seconds.mask(measurements.series == "s3")
    design = make_design(animal=range(4))
    summary = compute_summaries(uncaging_tables, design)["summary"].query(
        "measure == 'transient' and role == 'stimulated'"
    )
    expected = {"min from stimulus": 3, "frames from stimulus": 1}
    assert summary.set_index("time_unit").n_units.to_dict() == expected
    assert compare_groups(uncaging_tables, design).set_index("time_unit").n_units.to_dict() == expected


def test_p_values_are_adjusted_within_each_measure():
    tables = simulate_volumes([1, 3, 2, 5, 7, 6])
    tables["measurements"]["volume_um3"] = tables["measurements"].volume ** 2
    table = compare_groups(tables, make_design(group=[*"aaabbb"], animal=range(6)))
    assert table.family.tolist() == ["volume between groups", "volume_um3 between groups"]
    assert table.p_adjusted.tolist() == table.p.tolist()


def simulate_unbalanced(random_seed, animal_sigma):
    """Return 6 animals with 1 to 3 cells each, in the columns that `estimate_unit_means` takes."""
    rng = np.random.default_rng(random_seed)
    rows = []
    for unit in range(6):
        offset = rng.normal(0, animal_sigma)
        for cell in range(rng.integers(1, 4)):
            values = rng.normal(offset + rng.normal(0, 0.3), 1, rng.integers(2, 9))
            rows += [(unit % 2, unit, cell, value) for value in values]
    return pd.DataFrame(rows, columns=["group", "unit", "cell", "value"])


@pytest.mark.parametrize("animal_sigma", [0, 0.1, 2])
@pytest.mark.parametrize("random_seed", range(3))
def test_unit_weights_match_reml_by_dense_matrices(random_seed, animal_sigma):
    table = simulate_unbalanced(random_seed, animal_sigma)
    design = pd.get_dummies(table.group, dtype=float).to_numpy()
    indicators = [pd.get_dummies(table.groupby(keys).ngroup(), dtype=float) for keys in ("unit", ["unit", "cell"])]
    components = [*(indicator.to_numpy() @ indicator.to_numpy().T for indicator in indicators), np.eye(len(table))]

    def compute_precision(sigmas):
        return np.linalg.inv(np.tensordot(sigmas**2, components, 1))

    def compute_deviance(sigmas):
        precision = compute_precision(sigmas)
        information = design.T @ precision @ design
        residuals = table.value.to_numpy() - design @ np.linalg.solve(information, design.T @ precision @ table.value)
        return residuals @ precision @ residuals + np.linalg.slogdet(information)[1] - np.linalg.slogdet(precision)[1]

    precision = compute_precision(optimize.minimize(compute_deviance, [0.5, 0.5, 1], tol=1e-7).x)
    expected = np.bincount(table.unit, precision.sum(1))
    weights = estimate_unit_means(table).weight.droplevel("group").sort_index().to_numpy()
    assert weights / weights.sum() == pytest.approx(expected / expected.sum(), abs=1e-4)


def test_fit_that_does_not_converge_gives_no_p_value(monkeypatch):
    monkeypatch.setattr("spinetrace.analysis.mixed_model.MAX_ITERATIONS", 2)
    tables = simulate_volumes([0, 1, 2, 5, 6, 7], [3, 9, 4, 5, 8, 6])
    row = compare_groups(tables, make_design(group=[*"aaabbb"], animal=range(6))).iloc[0]
    assert row[["p", "p_adjusted", "low", "high"]].isna().all()
    assert row.difference == pytest.approx(row["mean"] - row.versus_mean, abs=1e-4)
    assert "did not converge" in row.note


@pytest.mark.parametrize(
    ("columns", "unit", "expected"),
    [
        ({"animal": [1, 1, 1], "sex": ["M", "F", "m"]}, None, ["1 (M)", "1 (F)", "1 (M)"]),
        ({"Mouse ID": [1, 1, 2], "sex": ["M", "", "F"]}, None, ["1", "1", "2"]),
        ({"animal": ["a", "b", "b"], "cell": [1, 1, 2]}, "cell", ["1 (a)", "1 (b)", "2"]),
        ({"litter": [1, 1, 2], "sex": ["M", "F", "F"]}, "litter", ["1", "1", "2"]),
    ],
)
def test_units_with_one_name_are_separated_by_their_attributes(columns, unit, expected):
    sheet = pd.DataFrame(columns).astype(str).rename(index="s{}".format)
    by, unit = resolve_design_columns(list(sheet), (), unit)
    assert build_design(sheet, Manifest(by=by, unit=unit)).unit.tolist() == expected


def test_empty_and_differently_cased_groups_are_reported(caplog):
    make_design(group=["WT", "", "wt"], animal=range(3))
    assert "No group is given for s1" in caplog.text
    assert "WT and wt" in caplog.text
