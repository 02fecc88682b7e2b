"""The dock follows the current pixel data and the transform of its image layer."""

import numpy as np
import pytest
import tifffile
from napari.layers._layer_actions import _duplicate_layer, _split_stack

import spinetrace
from spinetrace.analysis.results import Result
from spinetrace.io.projects import open_project
from spinetrace.project import edits

TRANSFORMS = {
    "translate": (0, 3, 5),
    "rotate": 30,
    "shear": (0, 0, 0.3),
    "affine": [[1, 0, 0, 0], [0, -1, 0.2, 3], [0, 0, 1, 5], [0, 0, 0, 1]],
}


def write_image(path, pixels, axes, **metadata):
    tifffile.imwrite(
        path, pixels, imagej=True, resolution=(12.5, 12.5), metadata={"axes": axes, "unit": "um", **metadata}
    )
    return path


def assert_layers_aligned(image, layers):
    for layer in layers:
        position = (1, 2, 20, 30)[-min(layer.ndim, image.ndim) :]
        assert layer.data_to_world(position)[-2:] == pytest.approx(image.data_to_world(position)[-2:]), layer.name


def test_layers_and_mouse_positions_follow_the_image_transform(user, small_series):
    image = user.viewer.add_image(small_series.frames, scale=(1, 0.08, 0.08), rotate=-10)
    user.wait_until_idle()
    for role in ("landmarks", "sketch", "shaft", "evolution", "probability"):
        getattr(user.layers, role).show()
    for name, value in TRANSFORMS.items():
        assert_layers_aligned(image, user.viewer.layers)
        setattr(image, name, value)
        user.wait_until_idle()
    user.layers.labels.layer.rotate = 45
    user.viewer.dims.order = (0, 2, 1)
    user.viewer.reset_view()
    user.wait_until_idle()
    assert_layers_aligned(image, user.viewer.layers)
    user.click_button(user.dock.find_page.click_button)
    user.drag_mouse((20, 70))
    user.click_button(user.dock.find_page.outline_button)
    user.draw_circle(60, 110, 7)
    user.layers.labels.paint_new_spine()
    user.drag_mouse((80, 20), (80, 26))
    user.wait_until_idle()
    seed_positions = [(seed.position.y_px, seed.position.x_px) for seed in user.state.seeds.values()]
    np.testing.assert_allclose(seed_positions, [(20, 70), (60, 110), (80, 23)], atol=1.5)
    user.dock.review_page.show_spine(1, 0)
    assert user.viewer.scene.camera.center[-2:] == pytest.approx(image.data_to_world((0, 20, 70))[:0:-1], abs=0.1)
    image.scale = (1, 0.1, 0.1)
    user.wait_until_idle()
    assert user.project.series.pixel_size == pytest.approx(0.1)
    assert_layers_aligned(image, user.viewer.layers)


def test_drawing_on_a_side_view_restores_the_yx_view(user, stack_file, tmp_path):
    (tmp_path / "seeds.csv").write_text("spine,frame,y,x,z\n1,0,20,30,1\n")
    user.dock.open_file(stack_file)
    user.dock.find_page.load_seeds(tmp_path / "seeds.csv")
    user.workspace.display.layer.rotate = 20
    user.viewer.dims.order = (0, 2, 1, 3)
    user.wait_until_idle()
    assert not len(user.layers.rings.layer.data)
    user.click_button(user.dock.find_page.outline_button)
    user.viewer.reset_view()
    user.draw_circle(40, 60, 7)
    seed = user.state.seeds[2]
    assert (seed.position.y_px, seed.position.x_px) == pytest.approx((40, 60), abs=1.5)
    assert_layers_aligned(user.workspace.display.layer, user.viewer.layers)


@pytest.mark.parametrize("modification", ["in place", "replaced"])
def test_modified_pixels_are_remeasured_and_the_saved_project_is_unchanged(
    user, input_files, small_series, tmp_path, modification
):
    if modification == "in place":
        user.viewer.open(input_files[0], plugin="napari")
    else:
        user.dock.open_file(input_files[0])
    user.wait_until_idle()
    user.dock.find_page.load_seeds(input_files[1])
    user.dock.track_page.track_spines()
    user.wait_until_idle()
    user.workspace.document.apply_edit(edits.accept_segmentations, 1, [3])
    user.wait_until_idle()
    user.dock.export_page.save_project(tmp_path / "work.spinetrace")
    original_measurements = Result(user.project).measurements
    layer = user.workspace.display.layer
    if modification == "in place":
        layer.data[:] //= 2
        user.dock.track_page.track_spines()
    else:
        layer.data = small_series.frames // 2
    user.wait_until_idle()
    expected_measurements = spinetrace.track(small_series.frames // 2, input_files[1], pixel_size=0.08).measurements
    np.testing.assert_allclose(Result(user.project).measurements.intensity, expected_measurements.intensity, rtol=0.2)
    assert user.state.segmentations[1, 3].is_anchor
    assert "save the layer too" in user.dock.export_page.project_label.text()
    np.testing.assert_allclose(
        Result(open_project(tmp_path / "work.spinetrace")[0]).measurements.intensity, original_measurements.intensity
    )
    user.dock.export_page.save_project(tmp_path / "halved.spinetrace")
    user.dock.open_file(input_files[0])
    user.dock.open_file(tmp_path / "halved.spinetrace")
    assert user.workspace.display.layer is layer
    assert user.labels.any()


def test_channels_are_selectable_in_a_file_that_napari_opened(user, small_series, tmp_path):
    two_channels = np.stack([small_series.frames, small_series.frames[:, ::-1]], axis=1)
    path = write_image(tmp_path / "two.tif", two_channels, "TCYX", finterval=30)
    form = user.dock.image_page.reading_form
    (layer,) = user.viewer.open(path, plugin="napari", rotate=15)
    user.wait_until_idle()
    form.channel_box.setValue(1)
    layer.translate = (0, 0, 4, 9)
    user.wait_until_idle()
    assert user.workspace.display.image_source.channel == 1
    assert_layers_aligned(layer, user.viewer.layers)
    layer.data = two_channels // 2
    user.wait_until_idle()
    series = user.project.series
    np.testing.assert_array_equal(series.read_plane(2, 0), two_channels[2, 1] // 2)
    assert (series.pixel_size, series.times[1], user.workspace.display.image_source) == (pytest.approx(0.08), 30, None)
    *_, second_layer = user.viewer.open(path, plugin="napari", channel_axis=1)
    user.wait_until_idle()
    assert user.workspace.display.layer is second_layer
    assert user.workspace.display.image_source.channel == 1
    assert list(user.project.series.other_channels) == [0]


def test_duplicating_and_splitting_layers_keep_the_project_open(seeded_user, small_series):
    layers = seeded_user.viewer.layers
    project = seeded_user.project
    image = seeded_user.workspace.display.layer
    for layer, action in [(image, _duplicate_layer), (layers["Spines"], _duplicate_layer), (image, _split_stack)]:
        layers.selection.active = layer
        action(layers)
        seeded_user.wait_until_idle()
        assert seeded_user.project is project
    seeded_user.workspace.loader.open_layer(layers[f"{image.name} layer 5"])
    np.testing.assert_array_equal(seeded_user.project.series.frames, small_series.frames[5:6])


def test_cropped_labels_are_aligned_with_a_multiscale_image(user, small_series):
    user.viewer.add_image(
        [small_series.frames, small_series.frames[:, ::2, ::2]], scale=(1, 0.08, 0.08), translate=(0, 1, 1)
    )
    user.wait_until_idle()
    user.viewer.add_labels(small_series.labels[0, 5:, 10:], name="crop", scale=(0.08, 0.08), translate=(1.4, 1.8))
    user.trigger_menu_action(user.dock.find_page.load_button, "crop")
    np.testing.assert_array_equal(user.labels[0, 5:, 10:], small_series.labels[0, 5:, 10:])


def test_missing_z_step_is_requested(user, stack_file):
    user.viewer.add_image(tifffile.imread(stack_file), scale=(1, 1, 0.08, 0.08))
    user.wait_until_idle()
    assert user.project is None
    assert "Type the z step" in user.visible_text
    user.dock.image_page.reading_form.z_step_box.setValue(0.7)
    assert user.project.series.z_step == 0.7
