import numpy as np
from scipy import ndimage

from spinetrace.core.numerics.patch import Patch
from spinetrace.project import edits


def test_learn_button_adapts_to_corrections_and_retracks_other_spines(project_user, small_series, tmp_path):
    user = project_user
    page = project_user.dock.prior_page
    corrections = {
        (spine, 0): Patch.from_mask(ndimage.binary_dilation(small_series.labels[0] == spine, iterations=2))
        for spine in (1, 2, 3)
    }
    user.workspace.document.apply_edit(edits.redraw_masks, corrections)
    user.wait_until_idle()
    original_area = np.count_nonzero(user.labels == 4)
    user.dock.show_page(user.dock.review_page)
    user.click_button(user.dock.review_page.learn_button)
    user.wait_until_idle()
    assert np.count_nonzero(user.labels == 4) > 1.15 * original_area
    assert all(user.state.segmentations[key].mask is mask for key, mask in corrections.items())
    assert "Cross-validated Dice" in page.summary_label.text()
    assert page.comparison_view.count() == page.gallery.count() == 3

    readout = user.workspace.document.prior.segmenter.readout
    user.dock.export_page.save_project(tmp_path / "adapted.spinetrace")
    user.dock.open_file(tmp_path / "adapted.spinetrace")
    np.testing.assert_array_equal(user.workspace.document.prior.segmenter.readout, readout)
    assert [mask.mask.windows.shape for mask, _ in user.workspace.document.training_masks] == [(1, 4, 64, 64)] * 3
