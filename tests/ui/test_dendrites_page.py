"""The walk for a single stack: the tree and its corrections, the table, the figure and the 3D view."""

import numpy as np
import pandas as pd
import pytest
import tifffile
from qtpy.QtCore import Qt

import spinetrace
from spinetrace.datasets.branched import BranchedRecipe, simulate_branched
from spinetrace.io.swc import write_swc
from spinetrace.plotting.spine_colours import CLASS_COLOURS
from spinetrace.project.tree_edits import get_tree

RECIPE = BranchedRecipe(size=(8, 16, 22), z_step=1.0, density=0.3, side_branches=1, has_crossing=False, random_seed=3)


@pytest.fixture(scope="module")
def stack_project_path(tmp_path_factory):
    case = simulate_branched(RECIPE)
    image_path = tmp_path_factory.mktemp("branches") / "stack.tif"
    metadata = {"axes": "TZYX", "unit": "um", "spacing": case.z_step}
    tifffile.imwrite(image_path, case.frames, imagej=True, resolution=(1 / case.pixel_size,) * 2, metadata=metadata)
    spinetrace.track(image_path, case.seeds, method="static", project=image_path.with_suffix(".spinetrace"))
    return image_path.with_suffix(".spinetrace")


@pytest.fixture
def stack_user(user, stack_project_path):
    """A user who has opened the stack's project, and whose edits are not saved to the shared file."""
    user.dock.open_file(stack_project_path)
    user.dock.export_page.save_project(stack_project_path.with_name(f"{id(user)}.spinetrace"))
    user.wait_until_idle()
    return user


def get_branch_point(tree, number, fraction):
    nodes = tree.branches[number].node_indices
    return tree.points_px[nodes[round(fraction * (len(nodes) - 1))], 1:]


def use_tool(user, name, *points_px):
    """Press a tool's button, click each point, and return the tree afterwards."""
    user.click_button(user.dock.dendrites_page.tool_buttons[name])
    for point_px in points_px:
        user.drag_mouse(point_px)
    user.wait_until_idle()
    return get_tree(user.project)


def test_tree_is_corrected_by_clicks_and_gives_the_table_and_figure(stack_user, tmp_path):
    user = stack_user
    page = user.dock.dendrites_page
    tree = get_tree(user.project)
    assert page.isVisible()
    assert f"3 branches, {tree.length_um:.1f} µm" in user.visible_text
    assert [page.table.item(row, 1).text() for row in range(3)] == [
        f"{round(branch.length_um, 2):.1f}" for branch in tree.branches.values()
    ]
    assert user.layers.scene.projection.is_visible

    spine, segmentation = list(user.state.get_frame_segmentations(0).items())[-1]
    user.navigation.show_frame(0, 0)
    user.drag_mouse(segmentation.position.yx_px)
    assert (user.navigation.selected_spine, user.navigation.z) == (spine, round(segmentation.position.z_slices))

    cut_point = get_branch_point(tree, 2, 0.5)
    assert len(use_tool(user, "Cut", cut_point).root_indices) == 2
    assert len(use_tool(user, "Join", get_branch_point(tree, 2, 0.45), get_branch_point(tree, 2, 0.55)).branches) == 3
    assert len(use_tool(user, "Delete", get_branch_point(tree, 3, 0.6)).branches) == 1
    assert page.table.rowCount() == 1
    new_tree = use_tool(user, "Add", get_branch_point(tree, 3, 0), get_branch_point(tree, 3, 0.95))
    assert new_tree.length_um == pytest.approx(tree.length_um, rel=0.1)
    assert page.table.rowCount() == 3
    new_tree = use_tool(user, "Set root", get_branch_point(tree, 2, 0.98))
    np.testing.assert_allclose(new_tree.points_px[new_tree.root_indices[0], 1:], get_branch_point(tree, 2, 1), atol=2)
    user.click_button(page.tool_buttons["Delete"])
    user.press_key(Qt.Key.Key_Escape)
    user.drag_mouse(cut_point)
    assert get_tree(user.project) is new_tree

    write_swc(tree, tmp_path / "tracing.swc")
    page.load_tracing(tmp_path / "tracing.swc")
    user.wait_until_idle()
    np.testing.assert_array_equal(get_tree(user.project).points_um, tree.points_um)
    page.save_table(tmp_path / "dendrites.csv")
    user.click_button(page.figure_button)
    user.qtbot.wait(200)  # the plot's timers
    user.wait_until_idle()
    assert user.dock.analysis_page.plot_view.rendering
    assert user.dock.analysis_page.plot_box.currentText() == "dendrites"
    assert pd.read_csv(tmp_path / "dendrites.csv").length.sum() == pytest.approx(tree.length_um, abs=0.02)
    assert not {"Projection", "Dendrites", "Branch numbers"} & {layer.name for layer in user.viewer.layers}


def test_3d_view_is_coloured_by_any_column_and_a_click_selects_a_spine(stack_user):
    user = stack_user
    page = user.dock.dendrites_page
    user.navigation.select_spine(None)
    page.view_3d_checkbox.click()
    page.colour_box.setCurrentText("length")
    user.wait_until_idle()
    surface = user.layers.scene.surface.layer
    assert not user.layers.labels.is_visible
    rows = spinetrace.Result(user.project).measurements.dropna(subset="length").sort_values("length")
    shortest, longest = rows.iloc[0], rows.iloc[-1]

    def get_tip_colour(row):
        """Return the colour of the vertex that is nearest to a spine's head."""
        head_um = np.array([row.z, row.y, row.x]) * get_tree(user.project).voxel_size_um
        return surface.vertex_colors[np.linalg.norm(surface.vertices - head_um, axis=1).argmin()]

    np.testing.assert_allclose(get_tip_colour(longest), page.legend.colouring.gradient[-1])
    np.testing.assert_allclose(
        user.layers.labels.layer.get_color(shortest.spine)[:3], page.legend.colouring.gradient[0]
    )
    user.viewer.scene.camera.angles = 0, 25, 30
    user.viewer.scene.camera.center = user.workspace.display.layer.data_to_world((longest.z, longest.y, longest.x))[-3:]
    user.wait_until_idle()
    user.qtbot.mouseClick(user.canvas, Qt.MouseButton.LeftButton)
    assert user.navigation.selected_spine == longest.spine
    assert get_tip_colour(longest).tolist() == [1, 1, 1]
    assert f"Spine {longest.spine}: branch {longest.branch}, {longest.path_distance:.1f} µm" in user.visible_text

    page.colour_box.setCurrentText("class")
    user.dock.show_page(user.dock.review_page)
    menu = user.dock.review_page.spine_button.menu()
    menu.aboutToShow.emit()
    class_menu = next(action.menu() for action in menu.actions() if action.text().startswith("Class"))
    next(action for action in class_menu.actions() if action.text() == "Filopodium").trigger()
    user.navigation.select_spine(None)
    user.wait_until_idle()
    np.testing.assert_allclose(get_tip_colour(longest), CLASS_COLOURS["filopodium"])
    user.navigation.select_spine(longest.spine)
    user.press_key(Qt.Key.Key_M)
    assert user.viewer.dims.ndisplay == 2
    assert user.layers.labels.is_visible
    assert user.layers.labels.layer.mode == "paint"
    assert user.layers.scene.surface.layer is None
