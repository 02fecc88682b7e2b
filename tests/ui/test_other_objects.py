import numpy as np
import pytest

from spinetrace.datasets.shape_sets import generate_handwriting_set, render_with_noise


@pytest.mark.parametrize("key", ["synthetic", "hand", "handwriting"])
def test_sample_prior_is_used_until_another_image_opens(user, input_files, key):
    user.viewer.open_sample("napari-spinetrace", key)
    user.wait_until_idle()
    user.click_button(user.dock.track_page.track_button)
    user.wait_until_idle()
    assert all(frame.any() for frame in user.labels)
    assert {segmentation.state for segmentation in user.state.segmentations.values()} == {"present"}
    user.dock.open_file(input_files[0])
    assert user.workspace.document.prior.pose_statistics is None


def test_group_prior_is_trained_from_layers_and_one_letter_is_corrected(user, compute_mean_dice):
    word, *training_words = generate_handwriting_set()[:10]
    page = user.dock.prior_page
    page.object_kind_box.setCurrentText("group")
    user.viewer.add_image(render_with_noise(word.labels, 0.3, np.random.default_rng(0)).repeat(3, 0))
    user.wait_until_idle()
    for index, training_word in enumerate(training_words[:4]):
        user.viewer.add_labels(training_word.labels[0], name=f"word {index}", visible=False)
        user.trigger_menu_action(page.add_button, f"word {index}")
    user.click_button(page.train_button)
    user.wait_until_idle()
    user.dock.find_page.start_adding_seeds()
    for centre in word.centroids:
        user.drag_mouse(centre)
        user.wait_until_idle()
    user.click_button(user.dock.track_page.track_button)
    user.wait_until_idle()
    assert compute_mean_dice(user.labels, word.labels.repeat(3, 0)) > 0.85
    user.dock.review_page.show_spine(1, 1)
    user.dock.review_page.start_redrawing()
    user.draw_circle(*word.centroids[0], 12)
    assert user.state.segmentations[1, 1].source == "drawn"
    assert not user.state.pending
