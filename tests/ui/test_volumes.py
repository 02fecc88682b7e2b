import shutil
from pathlib import Path

import numpy as np
import pytest

import spinetrace
from spinetrace.project import edits

DATA_DIRECTORY = Path(__file__).parent.parent / "data"


def wait_for_overlay_points(user):
    user.wait_until(lambda: len(user.layers.aperture_overlay.layer.data))
    return user.layers.aperture_overlay.layer.data[:, -2:]


def test_aperture_overlay_and_formula_follow_the_selected_reference(review_user):
    panel = review_user.dock.volume_panel
    workspace = review_user.workspace
    workspace.navigation.show_frame(0)
    workspace.navigation.select_spine(1)
    head, distant_head = (review_user.state.segmentations[spine, 0] for spine in (1, 4))
    assert np.hypot(*(wait_for_overlay_points(review_user) - [head.position.y_px, head.position.x_px]).T).min() < 5
    automatic_end_x = wait_for_overlay_points(review_user)[:, 1].max()
    volume = spinetrace.Result(workspace.document.project).measurements.volume[0]
    assert f"relative volume {volume:.3g} µm² = (sum" in panel.formula_label.text()

    (shaft,) = workspace.document.project.series_model.get_centre_lines(0, 0)
    review_user.trigger_menu_action(panel.reference_button, "for spine 1")
    click_position = tuple(shaft[np.abs(shaft[:, 1] - distant_head.position.x_px).argmin()])
    review_user.drag_mouse(click_position)
    review_user.wait_until_idle()
    reference = review_user.state.references[1]
    assert (reference.position.y_px, reference.position.x_px) == pytest.approx(click_position, abs=1)
    min_end_x = max(distant_head.position.x_px, automatic_end_x)
    review_user.wait_until(lambda: wait_for_overlay_points(review_user)[:, 1].max() > min_end_x)
    review_user.trigger_menu_action(panel.reference_button, "Automatic for spine 1")
    assert not review_user.state.references

    workspace.document.apply_edit(edits.mark_frames, 1, [0], "unobservable")
    review_user.wait_until_idle()
    review_user.wait_until(lambda: "no volume here: it is unobservable" in panel.formula_label.text())
    assert not len(review_user.layers.aperture_overlay.layer.data)


def test_legacy_project_keeps_its_volumes_until_remeasured(user, tmp_path):
    for name in ("format-2.tif", "format-2.spinetrace"):
        shutil.copy(DATA_DIRECTORY / name, tmp_path)
    api_measurements = spinetrace.measure_again(tmp_path / "format-2.spinetrace").measurements
    user.dock.open_file(tmp_path / "format-2.spinetrace")
    user.wait_until_idle()
    button = user.dock.volume_panel.measure_button
    legacy_result = spinetrace.Result(user.project)
    assert "earlier photometry" in user.visible_text
    user.click_button(button)
    user.wait_until_idle()
    remeasured_result = spinetrace.Result(user.project)
    assert (set(remeasured_result.measurements.photometry.dropna()), button.isVisible()) == ({2}, False)
    assert np.array_equal(remeasured_result.labels, legacy_result.labels)
    assert remeasured_result.measurements.volume.equals(api_measurements.volume)
    user.click_button(user.dock.undo_button)
    user.wait_until_idle()
    assert spinetrace.Result(user.project).measurements.volume.equals(legacy_result.measurements.volume)
    assert button.isVisible()
