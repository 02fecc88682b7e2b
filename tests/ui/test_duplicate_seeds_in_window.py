import numpy as np


def test_rings_follow_drift_and_a_second_click_is_merged_until_undone(seeded_user, small_series):
    user = seeded_user
    heads = small_series.truth.query("frame == 7")[["y", "x"]].to_numpy()
    assert np.abs(heads - small_series.seeds[["y", "x"]].to_numpy()).max() > 4
    user.navigation.show_frame(7)
    user.wait_until_idle()
    rings = user.layers.rings.layer
    np.testing.assert_allclose(rings.data[:, 1:], heads, atol=2.5)
    assert rings.border_color[:, 3].max() < 0.6

    user.click_button(user.dock.find_page.click_button)
    user.drag_mouse(tuple(heads[1]))
    user.click_button(user.dock.track_page.track_button)
    user.wait_until_idle()
    assert (user.project.spines, user.navigation.selected_spine) == ([1, 2, 3, 4], 2)
    assert "Merged spine 5 into spine 2" in user.dock.status_label.text()
    user.click_button(user.dock.undo_button)
    user.wait_until_idle()
    assert {spine for spine, _ in user.state.segmentations} == {1, 2, 3, 4, 5}


def test_merge_menu_joins_all_frames_unless_the_submenu_is_used(project_user):
    user = project_user
    button = user.dock.review_page.merge_button
    labels = user.labels
    user.dock.review_page.show_spine(1, 4)
    button.menu().aboutToShow.emit()
    submenu = button.menu().actions()[-1].menu()
    next(action for action in submenu.actions() if action.text() == "Spine 1 with 2").trigger()
    user.wait_until_idle()
    assert (user.labels == 2).any(axis=(1, 2)).tolist() == [True] * 4 + [False] * 4
    user.click_button(user.dock.undo_button)
    user.trigger_menu_action(button, "Spine 1 with 2")
    np.testing.assert_array_equal(user.labels == 1, np.isin(labels, (1, 2)))
    assert user.project.spines == [1, 3, 4]
