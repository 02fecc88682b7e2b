"""The dendrite tree of a z-stack: its tracing, its table, its corrections, and SWC files."""

from dataclasses import replace
from io import StringIO

import numpy as np
import pandas as pd
import pytest
import tifffile
from click.testing import CliRunner

import spinetrace
from spinetrace import Dendrites, InputError
from spinetrace.cli import command_group
from spinetrace.core.dendrite import tree_operations
from spinetrace.core.image.position import Position
from spinetrace.core.image.segmentation import Seed
from spinetrace.datasets.branched import BranchedRecipe, simulate_branched
from spinetrace.io.projects import open_project
from spinetrace.io.swc import read_swc, write_swc
from spinetrace.project import tree_edits
from spinetrace.study.comparisons import compute_comparisons
from spinetrace.study.sheet import read_rows

RECIPE = BranchedRecipe(size=(14, 18, 26), z_step=1.0, density=0.3, side_branches=1, random_seed=3)


def write_stack(path, frames):
    metadata = {"axes": "TZYX", "unit": "um", "spacing": RECIPE.z_step}
    tifffile.imwrite(path, frames, imagej=True, resolution=(1 / RECIPE.pixel_size,) * 2, metadata=metadata)


def get_branch_point(tree, number, fraction):
    """Return y, x and z in pixels and slices at `fraction` of a branch's length."""
    nodes = tree.branches[number].node_indices
    return tuple(tree.points_px[nodes[round(fraction * (len(nodes) - 1))], [1, 2, 0]].tolist())


def select_rows_clear_of_fork(measurements, tree):
    """Return the index of the spines whose branch does not depend on the last µm of the fork's position."""
    is_near_fork = (measurements.tree == 1) & ((measurements.path_distance - tree.branches[1].length_um).abs() < 1)
    assert (~is_near_fork).sum() >= 7
    return measurements.index[~is_near_fork]


def connect_points(action, first_point, second_point):
    action(*first_point[:2], *second_point[:2], first_point[2], second_point[2])


@pytest.fixture(scope="module")
def case():
    return simulate_branched(RECIPE)


@pytest.fixture(scope="module")
def directory(case, tmp_path_factory):
    """The stack, its project, and its exports in `out`."""
    directory = tmp_path_factory.mktemp("tree")
    write_stack(directory / "stack.tif", case.frames)
    outputs = {"out": directory / "out", "also": "tables swc dendrites", "project": directory / "stack.spinetrace"}
    spinetrace.track(directory / "stack.tif", case.seeds, method="static", **outputs)
    return directory


@pytest.fixture(scope="module")
def shared_editor(directory):
    return Dendrites.open(directory / "stack.spinetrace")


@pytest.fixture
def editor(shared_editor):
    yield shared_editor
    while shared_editor.undo():
        pass


@pytest.fixture(scope="module")
def numbers(case, shared_editor):
    """The traced branch under the middle of each true branch, by the true one's name."""
    side_number = min((2, 3), key=lambda number: np.ptp(case.tree.get_centre_line(number)[:, 2]))
    true_numbers = {"stem": 1, "side": side_number, "distal": 5 - side_number, "crossing": 4}
    points = {name: get_branch_point(case.tree, number, 0.5) for name, number in true_numbers.items()}
    project = shared_editor.project
    return {name: tree_edits.find_branch(project, Seed(0, Position.from_yx(*point))) for name, point in points.items()}


def test_fork_is_linked_and_crossing_is_kept_apart(case, editor, numbers):
    table = editor.result.dendrites.set_index("branch")
    assert sorted(numbers.values()) == list(table.index) == [1, 2, 3, 4]
    assert list(table.tree) == [1, 1, 1, 2]
    assert list(table.parent_branch.fillna(0)) == [0, 1, 1, 0]
    assert list(table.branch_order) == [1, 2, 2, 1]
    assert table.length.sum() == pytest.approx(case.tree.length_um, rel=0.03)
    assert table.start_distance[2] == table.length[1]


def test_spines_have_their_branch_and_path_distance(case, editor):
    table = editor.result.measurements.merge(case.truth, on="spine", suffixes=("", "_true"))
    assert len(table) >= 10
    assert (table.branch == table.branch_true).mean() >= 0.9
    assert (table.path_distance - table.path_distance_true)[table.tree == 1].abs().median() < 0.7


def test_dendrite_table_summarizes_the_measurements(directory):
    table = pd.read_csv(directory / "out" / "dendrites.csv").set_index("branch")
    measurements = pd.read_csv(directory / "out" / "measurements.csv").query("state == 'present'")
    for number, spines in measurements.groupby("branch"):
        row = table.loc[number]
        assert row.spines == len(spines)
        assert row.density == pytest.approx(len(spines) / row.length, abs=2e-3)
        assert row.protruding_density == pytest.approx((spines.protrusion >= 0.4).sum() / row.length, abs=2e-3)
        assert row.mushroom_fraction == pytest.approx((spines["class"] == "mushroom").mean(), abs=1e-4)
        for name in ("volume_um3", "length", "neck_length"):
            assert row[f"median_{name}"] == pytest.approx(spines[name].median(), abs=1e-3)


def test_dendrite_labels_lie_on_their_shafts_and_omit_the_spines(case, directory, numbers):
    labels = tifffile.imread(directory / "out" / "dendrites.tif")
    assert labels.shape == case.frames.shape[1:]
    assert not labels[tifffile.imread(directory / "out" / "labels.tif") > 0].any()
    values = labels[tuple(case.tree.points_px.round().astype(int).T)]
    assert (values == case.tree.branch_numbers).mean() > 0.85
    assert np.quantile(case.frames[0][labels > 0], 0.05) > np.quantile(case.frames, 0.9)


def test_exported_swc_gives_the_same_tables(case, directory, tmp_path):
    swc_path = directory / "out" / "dendrites.swc"
    rows = np.loadtxt(swc_path)
    children = rows[rows[:, 6] > 0]
    length_um = np.linalg.norm(children[:, 2:5] - rows[children[:, 6].astype(int) - 1, 2:5], axis=1).sum()
    assert length_um == pytest.approx(pd.read_csv(directory / "out" / "dendrites.csv").length.sum(), abs=0.02)
    spinetrace.track(directory / "stack.tif", case.seeds, method="static", swc=swc_path, out=tmp_path, also="tables")
    for name in ("dendrites.csv", "measurements.csv", "turnover.csv"):
        assert (tmp_path / name).read_bytes() == (directory / "out" / name).read_bytes()


def test_root_reverses_path_distances_and_is_undone(editor, numbers):
    before = editor.result.measurements
    length_um = editor.tree.branches[4].length_um
    editor.root(*get_branch_point(editor.tree, 4, 1))
    after = editor.result.measurements
    np.testing.assert_allclose(
        after.path_distance[after.tree == 2], length_um - before.path_distance[before.tree == 2], atol=0.11
    )
    # It is a difference of two rounded path distances.
    np.testing.assert_allclose(after.neighbour_distance, before.neighbour_distance, atol=0.021)
    unchanged_names = before.columns.drop(["path_distance", "neighbour_distance"])
    pd.testing.assert_frame_equal(after[unchanged_names], before[unchanged_names])
    editor.undo()
    pd.testing.assert_frame_equal(editor.result.measurements, before)


@pytest.mark.parametrize(("fraction", "branch_count"), [(0.5, 5), (0.08, 3)], ids=["middle", "beside the fork"])
def test_join_reverses_cut(editor, numbers, fraction, branch_count):
    tree = editor.tree
    point = get_branch_point(tree, numbers["side"], fraction)
    editor.cut(*point)
    assert (len(editor.tree.root_indices), len(editor.tree.branches)) == (3, branch_count)
    assert editor.tree.length_um == pytest.approx(tree.length_um)
    connect_points(editor.join, point, point)
    assert (len(editor.tree.root_indices), len(editor.tree.branches)) == (2, 4)
    assert editor.tree.length_um == pytest.approx(tree.length_um, abs=1.0)


def test_deleted_branch_is_uncounted_until_it_is_added_again(editor, numbers):
    tree = editor.tree
    before = editor.result.measurements
    is_on_side = before.branch == numbers["side"]
    assert is_on_side.any()
    editor.delete(numbers["side"])
    result = editor.result
    assert len(result.dendrites) == 2
    assert (result.measurements.uncounted == "off the tree").equals(is_on_side)
    assert result.tables()["turnover"].present.sum() == (before.state[~is_on_side] == "present").sum()
    pd.testing.assert_series_equal(result.measurements.volume, before.volume)
    editor.add(*get_branch_point(tree, numbers["side"], 1)[:2], *get_branch_point(tree, 1, 0.5)[:2])
    assert editor.tree.length_um == pytest.approx(tree.length_um, abs=1.0)
    rows = select_rows_clear_of_fork(before, tree)
    assert editor.result.measurements.branch[rows].equals(before.branch[rows])


def test_no_spine_is_counted_once_every_branch_is_deleted(editor):
    while editor.tree.branches:
        editor.delete(1)
    result = editor.result
    assert result.measurements.branch.isna().all()
    assert result.dendrites.empty
    assert result.tables()["turnover"].empty


def test_invalid_edits_name_the_cause_and_change_nothing(editor):
    stem_point, tip_point = get_branch_point(editor.tree, 1, 0.3), get_branch_point(editor.tree, 2, 1)
    for edit, message in [
        (lambda: editor.cut(*tip_point), "end of branch 2"),
        (lambda: editor.root(-50, 3), "outside the image"),
        (lambda: editor.root(2, 2), "on no branch"),
        (lambda: editor.delete(9), "numbered 1 to 4"),
        (lambda: connect_points(editor.join, stem_point, tip_point), "connected already"),
        (lambda: connect_points(editor.add, stem_point, get_branch_point(editor.tree, 1, 0.9)), "not traced yet"),
        (lambda: editor.add(2, 2, 25, 2), "No dendrite runs between"),
        (lambda: editor.do("cut here"), "Write it as: cut Y X Z"),
    ]:
        with pytest.raises(InputError, match=message):
            edit()
    assert not editor.project.can_undo


def test_command_stores_its_edits_in_a_new_project(directory, tmp_path):
    arguments = [str(directory / "stack.spinetrace"), "--do", "delete 4", "--project", str(tmp_path / "new.spinetrace")]
    output = CliRunner().invoke(command_group, ["dendrites", *arguments], catch_exceptions=False).stdout
    assert list(pd.read_csv(StringIO(output)).branch) == [1, 2, 3]
    reopened = Dendrites.open(tmp_path / "new.spinetrace")
    assert reopened.result.dendrites.to_csv(index=False, lineterminator="\n") == output
    reopened.reset()
    assert len(reopened.list_branches()) == 4


def test_tracing_gets_a_shaft_where_none_was_found(case, directory, tmp_path):
    """With only the trunk drawn, the other dendrites are no shafts, as if they had been missed."""
    project, source = open_project(directory / "stack.spinetrace")
    expected = spinetrace.Result(project).measurements
    project.state.drawn_shafts[0] = (case.tree.points_px[case.tree.branches[1].node_indices, 1:],)
    editor = Dendrites(project, source)
    assert len(editor.tree.branches) == 1
    write_swc(replace(case.tree, radii_um=0 * case.tree.radii_um), tmp_path / "truth.swc")
    editor.load_swc(tmp_path / "truth.swc")
    result = editor.result
    assert result.tree.length_um == pytest.approx(case.tree.length_um)
    assert 0.25 < result.tree.radii_um.min() <= result.tree.radii_um.max() < 0.8
    rows = select_rows_clear_of_fork(expected, case.tree)
    assert result.measurements.branch[rows].equals(expected.branch[rows])
    assert (result.measurements.volume / expected.volume)[expected.branch > 1].median() == pytest.approx(1, abs=0.15)
    editor.save(tmp_path / "traced.spinetrace")
    pd.testing.assert_frame_equal(Dendrites.open(tmp_path / "traced.spinetrace").result.dendrites, result.dendrites)


@pytest.mark.parametrize(
    ("offset_um", "message"),
    [((0, 0, 500), "outside the image"), ((40, 0, 0), "outside the image"), ((0, 4, 5), "on no dendrite")],
)
def test_misplaced_tracing_is_refused(case, editor, tmp_path, offset_um, message):
    write_swc(replace(case.tree, points_um=case.tree.points_um + offset_um), tmp_path / "moved.swc")
    with pytest.raises(InputError, match=message):
        editor.load_swc(tmp_path / "moved.swc")
    assert not editor.project.can_undo


def test_tracing_is_cropped_to_the_image(case, editor, tmp_path, caplog):
    outer_node = np.r_[case.tree.points_um[0] - (0, 0, 30), 0.5][None]
    write_swc(tree_operations.insert_line(case.tree, outer_node, 0, None), tmp_path / "long.swc")
    editor.load_swc(tmp_path / "long.swc")
    assert editor.tree.length_um == pytest.approx(case.tree.length_um, abs=0.5)
    assert "outside the image" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# only a comment\n", "has no node"),
        ("1 3 0 0 0 1 -1\n2 3 5 0 0 1\n", "line 2"),
        ("1 3 0 0 0 1 -1\n2 3 nan 0 0 1 1\n", "line 2"),
        ("1 3 0 0 0 1 -1\n1 3 5 0 0 1 1\n", "node 1 twice"),
        ("1 3 0 0 0 1 -1\n2 3 5 0 0 1 7\n", "parent 7"),
        ("1 3 0 0 0 1 3\n2 3 5 0 0 1 1\n3 3 9 0 0 1 2\n", "loop"),
        ("1 3 0 0 0 1 1\n", "loop"),
        ("1 1 0 0 0 1 -1\n", "has no dendrite"),
        ("1 3 0 0 0 1 -1\n2 3 1e9 0 0 1 1\n", "over the limit"),
    ],
)
def test_malformed_swc_is_refused_before_anything_is_written(directory, tmp_path, text, message):
    (tmp_path / "bad.swc").write_text(text)
    with pytest.raises(InputError, match=message):
        spinetrace.track(directory / "stack.tif", swc=tmp_path / "bad.swc", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_swc_reader_accepts_any_order_and_omits_soma_and_axon(tmp_path):
    lines = [
        "# µm",
        "9\t3\t3 4 12 0.5 5 # tip",
        "1 1 0 0 0 5 -1",
        "2 1 0 -5 0 5 1",
        "5 3 3 4 0 0.5 1",
        "7 2 -9 0 0 0.2 1",
    ]
    (tmp_path / "cell.swc").write_bytes("\r\n".join(lines).encode("latin-1"))
    tree = read_swc(tmp_path / "cell.swc")
    np.testing.assert_array_equal(tree.points_um, [(0, 0, 0), (0, 4, 3), (12, 4, 3)])
    assert list(tree.path_distances_um) == [0, 5, 17]


def test_stack_with_no_dendrite_warns_and_writes_empty_outputs(tmp_path, caplog):
    write_stack(tmp_path / "noise.tif", np.random.default_rng(0).poisson(20, (1, 5, 100, 100)).astype(np.uint16))
    outputs = {"out": tmp_path / "out", "also": "tables swc dendrites", "project": tmp_path / "noise.spinetrace"}
    assert spinetrace.track(tmp_path / "noise.tif", **outputs).dendrites.empty
    assert "No dendrite was found" in caplog.text
    assert not tifffile.imread(tmp_path / "out" / "dendrites.tif").any()
    with pytest.raises(InputError, match="No dendrite was found"):
        Dendrites.open(tmp_path / "noise.spinetrace").root(5, 5)


def test_sheet_column_swc_is_a_path_beside_the_sheet(tmp_path):
    (tmp_path / "sheet.csv").write_text("image,SWC\nstack.tif,tracings/cell.swc\n")
    assert read_rows(tmp_path / "sheet.csv")[0].parse_options()["swc"] == tmp_path / "tracings" / "cell.swc"


def test_study_compares_dendrites_weighted_by_length(editor):
    lengths_um = [30.0, 10.0, 50.0]
    tables = {"measurements": {}, "dendrites": {}}
    spine_counts = {"a": (30, 2), "b": (33, 3), "c": (26, 2), "d": (15, 1), "e": (11, 1), "f": (19, 1)}
    for name, counts in spine_counts.items():
        spines = np.array([*counts, 0])
        tables["measurements"][name] = editor.result.measurements
        tables["dendrites"][name] = editor.result.dendrites[1:].assign(
            length=lengths_um, spines=spines, density=spines / lengths_um
        )
    tables = {name: pd.concat(rows, names=["series"]).reset_index("series") for name, rows in tables.items()}
    names = list(spine_counts)
    design = pd.DataFrame({"group": [*"xxxyyy"], "unit": names, "cell": "", "individual": range(6)}, names)
    comparison = compute_comparisons(tables, design, "animal")["comparisons"].set_index("measure")
    assert comparison.loc["dendrite_density", ["mean", "versus_mean"]].tolist() == [0.8, 0.4]
    assert comparison.p["dendrite_density"] < 0.01
    assert {"mushroom_fraction", "median_volume_um3", "median_neck_length"} <= set(comparison.index)
