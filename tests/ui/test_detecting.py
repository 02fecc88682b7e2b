from spinetrace.io.sample import SAMPLE_STACK
from spinetrace.project import edits


def test_sensitivity_slider_adds_seeds_and_the_detector_is_fine_tuned(user):
    find_page = user.dock.find_page
    prior_page = user.dock.prior_page
    user.dock.open_file(SAMPLE_STACK)
    user.dock.show_page(find_page)
    user.click_button(find_page.detect_button)
    user.wait_until_idle()
    default_seed_count = len(user.state.seeds)
    find_page.sensitivity_slider.setValue(find_page.sensitivity_slider.maximum())
    user.wait_until_idle()
    assert len(user.state.seeds) > default_seed_count
    assert len(user.layers.seeds.layer.data) == len(user.state.seeds)
    assert user.project.settings.sensitivity == 1
    user.workspace.document.apply_edit(edits.delete_spines, user.project.spines[default_seed_count:])
    user.dock.show_page(prior_page)
    user.click_button(prior_page.fine_tune_button)
    user.wait_until_idle()
    assert f"The detector has learned from {default_seed_count} spines" in user.visible_text
    assert user.project.prior.detector.examples_by_image
