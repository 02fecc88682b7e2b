"""The straightened image of a branch, and the statistics along it in the exports."""

import numpy as np
import pandas as pd
import pytest
from skimage.measure import points_in_poly

import spinetrace
from spinetrace.analysis.straightening import straighten_branches
from spinetrace.io.exports import export_result, plan_export
from spinetrace.io.projects import open_project
from spinetrace.plotting.meshes import build_spine_mesh, build_tube_mesh
from spinetrace.project import edits


def compute_signed_volume(mesh):
    return np.linalg.det(mesh.vertices_um[mesh.faces]).sum() / 6


@pytest.fixture(scope="module")
def result(marked_project_path):
    return spinetrace.Result(open_project(marked_project_path)[0])


def test_straightened_shaft_is_central_and_spines_are_at_their_distances(result):
    (straightened,) = straighten_branches(result, [result.tree.branches[1]])
    peak_offsets_um = straightened.offsets_um[np.nan_to_num(straightened.intensity).argmax(axis=0)]
    assert np.percentile(np.abs(peak_offsets_um), 80) < 0.2
    rows = result.measurements.query("frame == 0 and state == 'present' and branch == 1").set_index("spine")
    assert len(rows) >= 3
    assert list(straightened.spines) == rows.index.tolist()
    for spine, (head_um, contours_um) in straightened.spines.items():
        assert head_um[1] == pytest.approx(rows.path_distance[spine], abs=1)
        assert abs(head_um[0]) > 0.5
        assert any(points_in_poly([head_um], contour).all() for contour in contours_um)


def test_meshes_are_closed_and_enclose_their_labels(result):
    voxel_size_um = np.array(result.tree.voxel_size_um)
    spine, segmentation = next(item for item in result.state.get_frame_segmentations(0).items() if item[1].mask)
    voxels_um = np.argwhere(result.labels[0] == spine) * voxel_size_um
    mesh = build_spine_mesh(segmentation, voxel_size_um)
    assert compute_signed_volume(mesh) == pytest.approx(len(voxels_um) * voxel_size_um.prod(), rel=0.2)
    np.testing.assert_allclose(mesh.vertices_um.mean(0), voxels_um.mean(0), atol=0.15)
    tube = build_tube_mesh(np.linspace([1, 2, 3], [7, 2, 11], 20), np.full(20, 0.5))
    assert compute_signed_volume(tube) == pytest.approx(10 * np.pi * 0.5**2, rel=0.05)


def test_adjacent_new_spines_are_reported_as_clustered(make_project, tmp_path):
    project = make_project()
    spines = spinetrace.Result(project).measurements.query("frame == 0").sort_values("path_distance")
    pair_index = int(np.diff(spines.path_distance).argmin())
    for spine in spines.spine[pair_index : pair_index + 2]:
        edits.mark_frames(project, spine, [0, 1], "absent")
    export_result(spinetrace.Result(project), plan_export(tmp_path, "tables report", []))
    test = pd.read_csv(tmp_path / "clustering.csv").set_index("event").loc["new"]
    assert [test.spines, test.candidates, test.permutations] == [2, 4, 6]
    assert test.p_value == pytest.approx(1 / 6, abs=1e-6)
    last_rows = pd.read_csv(tmp_path / "measurements.csv").query("frame == 7")
    assert test.nearest_distance == pytest.approx(last_rows.neighbour_distance.min())
    assert pd.read_csv(tmp_path / "profile.csv").groupby("frame").spines.sum().tolist() == [2, 2] + [4] * 6
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("branch 1, straightened", "<td>0.167</td>", "Clustering was tested"))
