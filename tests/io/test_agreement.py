"""`compare`, on marks whose disagreements are known by construction."""

import math

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import spinetrace
from spinetrace import InputError
from spinetrace.cli import command_group

PIXEL_SIZE_UM = 0.1
COUNT_COLUMNS = ["a", "b", "both"]


@pytest.fixture
def marks():
    """Twenty spines 2 µm apart along x, in four frames that drift. Spine 3 is lost and spine 8 gained in frame 2."""
    rows = [
        (spine, frame, 100.0 + 20 * (spine % 2) + 30 * frame, 20.0 * spine)
        for spine in range(1, 21)
        for frame in range(4)
        if not (spine == 3 and frame >= 2) and not (spine == 8 and frame < 2)
    ]
    return pd.DataFrame(rows, columns=["spine", "frame", "y", "x"])


def compare_tables(first, second, **options):
    return spinetrace.compare(first, second, pixel_size=PIXEL_SIZE_UM, **options)


def count_disagreements(agreement):
    return len(agreement.spines) + len(agreement.links) + len(agreement.events)


def test_tips_with_other_numbers_agree_with_heads(marks):
    tips = marks.assign(spine=500 - marks.spine, y=marks.y + np.where(marks.spine % 2, 9, -9))
    agreement = compare_tables(marks, tips.sample(frac=1, random_state=0))
    assert agreement.scores.both.tolist() == [76, 56, 56, 1, 1, 2]
    assert (agreement.scores.f1 == 1).all()
    assert (agreement.scores.kappa.drop("identities") == 1).all()
    assert (agreement.matches.spine_a + agreement.matches.spine_b == 500).all()
    assert count_disagreements(agreement) == 0


def test_missed_mark_and_broken_link_are_listed_and_scored(marks):
    other = marks.query("not (spine == 5 and frame == 3)").copy()
    other.loc[(other.spine == 12) & (other.frame >= 1), "spine"] = 99
    agreement = compare_tables(marks, other)
    scores = agreement.scores
    assert scores.loc["spines", COUNT_COLUMNS].tolist() == [76, 75, 75]
    assert scores.loc["links", COUNT_COLUMNS].tolist() == [56, 54, 54]
    assert scores.loc["identities", COUNT_COLUMNS].tolist() == [55, 54, 54]
    assert scores.loc["events", [*COUNT_COLUMNS, "precision", "recall"]].tolist() == [2, 5, 2, 0.4, 1]
    assert agreement.spines[["scorer", "spine", "frame", "other_state"]].to_numpy().tolist() == [["a", 5, 3, "absent"]]
    assert agreement.links.query("spine == 12")[["other_before", "other_after"]].to_numpy().tolist() == [[12, 99]]
    assert agreement.events[["spine", "event", "frame"]].to_numpy().tolist() == [
        [5, "loss", 3],
        [12, "loss", 1],
        [99, "gain", 1],
    ]
    reversed_scores = compare_tables(other, marks).scores
    pd.testing.assert_series_equal(reversed_scores.recall, scores.precision, check_names=False)


def test_kappa_equals_its_definition(marks):
    scores = compare_tables(marks, marks.query("not (spine in (5, 6) and frame == 3)")).scores
    # Of 58 intervals in which a spine exists, both call 2 events, and only B calls 2.
    observed = 56 / 58
    expected = (2 * 4 + 56 * 54) / 58**2
    assert scores.kappa["events"] == pytest.approx((observed - expected) / (1 - expected), abs=1e-4)


def test_exchanged_identities_of_close_neighbours_are_found(marks):
    neighbour = marks.query("spine == 10").assign(spine=30, x=lambda table: table.x + 7)
    first = pd.concat([marks, neighbour], ignore_index=True)
    second = first.assign(spine=first.spine.where(first.frame < 3, first.spine.replace({10: 30, 30: 10})))
    agreement = compare_tables(first, second)
    assert sorted(agreement.links.spine) == [10, 10, 30, 30]
    assert agreement.spines.empty


def test_only_the_common_segment_is_compared(marks):
    elsewhere = marks.assign(spine=marks.spine + 100, y=marks.y + 300)
    whole_field = pd.concat([marks, elsewhere])
    agreement = compare_tables(marks, whole_field)
    assert count_disagreements(agreement) == 0
    assert agreement.outside.spine.tolist() == list(range(101, 121))
    assert "20 spines of B outside" in agreement.format_summary()
    assert compare_tables(marks, whole_field, margin=math.inf).scores.precision["spines"] == 0.5


def test_unscored_day_creates_no_events(marks):
    agreement = compare_tables(marks, marks.query("frame != 2"))
    assert count_disagreements(agreement) == 0
    assert agreement.scores.both["events"] == 2
    assert "frame 2" in agreement.format_summary()
    whole_field = pd.concat([marks, marks.assign(spine=marks.spine + 100, y=marks.y + 300)])
    agreement = compare_tables(whole_field, whole_field.query("frame != 2 or spine < 100"))
    assert count_disagreements(agreement) == 0
    assert agreement.scores.both["events"] == 4


def test_event_across_an_unobservable_day_matches(marks):
    other = marks.assign(state=np.where((marks.spine == 3) & (marks.frame == 1), "unobservable", "present"))
    agreement = compare_tables(marks, other)
    assert agreement.events.empty
    assert agreement.spines[["spine", "frame", "other_state"]].to_numpy().tolist() == [[3, 1, "unobservable"]]


def test_depth_separates_spines_only_with_a_z_step(marks):
    first = marks.assign(z=2)
    second = marks.assign(z=np.where(marks.spine == 1, 12, 3))
    assert compare_tables(first, second).spines.empty
    assert set(compare_tables(first, second, z_step=1).spines.spine) == {1}


def test_single_frame_has_no_links_and_no_kappa(marks):
    scores = compare_tables(marks.query("frame == 0"), marks.query("frame == 0 and spine != 4")).scores
    assert scores.loc["spines", COUNT_COLUMNS].tolist() == [19, 18, 18]
    assert scores.kappa.isna().all()
    assert scores.a["links"] == 0


@pytest.mark.parametrize(
    ("change_table", "options", "message"),
    [
        (pd.DataFrame.copy, {"pixel_size": None}, "Give pixel_size"),
        (pd.DataFrame.copy, {"pixel_size": -1}, "pixel_size=-1"),
        (pd.DataFrame.copy, {"tolerance": math.nan}, "tolerance"),
        (pd.DataFrame.copy, {"margin": 0.5}, "margin"),
        (lambda table: table.rename(columns={"y": "x", "x": "y"}), {}, "not marks of one image"),
        (lambda table: table.assign(frame=table.frame + 10), {}, "no frame in which both"),
        (lambda table: table[:0], {}, "no frame in which both"),
        (lambda table: table.assign(spine=1), {}, "two marks in frame"),
        (lambda table: table.assign(y=math.inf), {}, "Mark 1 of table B"),
        (lambda table: table.drop(columns="x"), {}, "table B"),
    ],
)
def test_invalid_input_is_refused(marks, change_table, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        spinetrace.compare(marks, change_table(marks), **{"pixel_size": PIXEL_SIZE_UM} | options, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_command_compares_a_table_with_a_project(marked_project_path, day_marks, tmp_path):
    omitted_mark = day_marks.iloc[-1]
    day_marks.iloc[:-1].assign(spine=day_marks.spine + 40).to_csv(tmp_path / "marks.csv", index=False)
    arguments = ["compare", str(tmp_path / "marks.csv"), str(marked_project_path), f"--out={tmp_path}", "--margin=inf"]
    assert "kappa" in CliRunner().invoke(command_group, arguments, catch_exceptions=False).output
    scores = pd.read_csv(tmp_path / "agreement.csv", index_col="measure")
    assert scores.loc["spines", COUNT_COLUMNS].tolist() == [len(day_marks) - 1, len(day_marks), len(day_marks) - 1]
    disagreements = pd.read_csv(tmp_path / "spine-disagreements.csv")[["scorer", "spine", "frame"]]
    assert disagreements.to_numpy().tolist() == [["b", omitted_mark.spine, omitted_mark.frame]]
    with pytest.raises(InputError, match="one of the inputs"):
        spinetrace.compare(marked_project_path, tmp_path / "agreement.csv", out=tmp_path)


def test_projects_must_be_of_one_image(marked_project_path, tracked_result, day_marks):
    assert count_disagreements(spinetrace.compare(marked_project_path, marked_project_path)) == 0
    with pytest.raises(InputError, match="different images"):
        spinetrace.compare(marked_project_path, tracked_result)
    with pytest.raises(InputError, match="outside the image"):
        spinetrace.compare(marked_project_path, day_marks.assign(frame=day_marks.frame + 1))
    with pytest.raises(InputError, match="contradicts"):
        spinetrace.compare(marked_project_path, day_marks, pixel_size=0.5)


def test_gains_are_not_held_against_clicks_in_the_first_frame(tracked_result):
    marks = tracked_result.measurements[["spine", "frame", "y", "x"]]
    gained = marks.query("spine == 1 and frame > 3").assign(spine=9, y=1.0)
    agreement = spinetrace.compare(pd.concat([marks, gained]), tracked_result, margin=math.inf)
    assert count_disagreements(agreement) == 0
    assert agreement.outside.spine.tolist() == [9]
