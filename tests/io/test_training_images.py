"""Adaptation of the segmentation network to masks that are paired with images."""

import numpy as np
import pytest
import tifffile
from click.testing import CliRunner
from scipy import ndimage

import spinetrace
from spinetrace import InputError
from spinetrace.cli import command_group
from spinetrace.datasets.series import Recipe, simulate
from spinetrace.io.exports import export_result, plan_export
from spinetrace.io.priors import read_prior
from spinetrace.io.training_images import TrainingImages
from spinetrace.io.training_masks import read_masks


def dilate_labels(labels):
    """Return `labels` dilated by 2 pixels, as another annotation convention."""
    disc = np.hypot(*np.mgrid[-2:3, -2:3]) < 2.3
    return np.where(labels > 0, labels, ndimage.grey_dilation(labels, footprint=disc[None]))


@pytest.fixture(scope="module")
def cells():
    return [
        simulate(Recipe(frames=1, height=8, width=12, pixel_size=0.08, spines=4, random_seed=seed)) for seed in (20, 21)
    ]


@pytest.fixture
def directories(cells, tmp_path):
    """Masks with no pixel size, and calibrated images whose names differ in case and punctuation."""
    masks = tmp_path / "masks"
    images = tmp_path / "images"
    masks.mkdir()
    images.mkdir()
    for index, cell in enumerate(cells):
        tifffile.imwrite(masks / f"cell-{index}_mask.tif", dilate_labels(cell.labels)[0])
        calibration = {"imagej": True, "resolution": (1 / cell.pixel_size,) * 2, "metadata": {"unit": "um"}}
        tifffile.imwrite(images / f"Cell_{index}.tif", cell.frames[0], **calibration)
    return masks, images


def test_adapted_network_is_saved_and_reproduces_the_annotation_convention(
    directories, small_series, tracked_result, compute_mean_dice, tmp_path
):
    masks, images = directories
    arguments = ["train", str(masks), "--images", str(images), "--out", str(tmp_path / "wide.spineprior")]
    output = CliRunner().invoke(command_group, arguments).output
    assert "adapted to 8 spine(s)" in output
    assert "no image" not in output
    adaptation = read_prior(tmp_path / "wide.spineprior").segmenter.adaptation
    assert adaptation.dice_after > adaptation.dice_before + 0.05
    adapted = spinetrace.track(
        small_series.frames, small_series.seeds, pixel_size=0.08, prior=tmp_path / "wide.spineprior"
    )
    expected = dilate_labels(small_series.labels)
    assert compute_mean_dice(adapted.labels, expected) > max(
        compute_mean_dice(tracked_result.labels, expected) + 0.05, 0.87
    )


def test_pairing_by_order_equals_pairing_by_file_name(cells, directories):
    by_name = spinetrace.train(directories[0], images=directories[1])
    masks = [dilate_labels(cell.labels) for cell in cells]
    images = [cell.frames for cell in cells]
    by_order = spinetrace.train(masks, images=images, pixel_size=0.08)
    expected_readout = by_name.prior.segmenter.readout
    np.testing.assert_allclose(by_order.prior.segmenter.readout, expected_readout, atol=1e-3, equal_nan=False)


def test_mask_without_an_image_trains_only_the_shape_prior(directories):
    masks, images = directories
    (images / "Cell_1.tif").unlink()
    training = spinetrace.train(masks, images=images, pixel_size=0.08)
    assert sum(training.class_counts.values()) == 8
    assert len(training.comparisons) == 4
    assert "4 mask(s) have no image, so they teach the shape alone" in training.summary()


def test_mismatched_masks_and_images_are_rejected(directories, cells):
    masks, images = directories
    with pytest.raises(InputError, match="2 masks and 1 images"):
        spinetrace.train([cell.labels for cell in cells], images=cells[0].frames, pixel_size=0.08)
    with pytest.raises(InputError, match=r"shape \(1, 100, 150\), and its image has shape \(1, 100, 140\)"):
        spinetrace.train(cells[0].labels, images=cells[0].frames[..., :140], pixel_size=0.08)
    with pytest.raises(InputError, match="both a mask and an image"):
        spinetrace.train(masks, images=masks, pixel_size=0.08)
    with pytest.raises(InputError, match="one of the inputs"):
        spinetrace.train(masks, images=images, out=images / "Cell_0.tif")
    for path in list(images.iterdir()):
        path.rename(path.with_stem(f"other {path.stem}"))
    with pytest.raises(InputError, match="None of the 8 masks pairs"):
        spinetrace.train(masks, images=images, pixel_size=0.08)


def test_rois_and_labels_give_the_same_windows(tracked_result, input_files, tmp_path):
    export_result(tracked_result, plan_export(tmp_path / "out", ["rois"], []))
    from_labels, from_rois = (
        read_masks([path], None, images=TrainingImages([input_files[0]], [path], None))
        for path in (tmp_path / "out" / "labels.tif", tmp_path / "out" / "RoiSet.zip")
    )
    assert [len(mask.windows) for mask in from_labels] == [3] * 4
    assert np.isfinite([mask.windows for mask in from_labels]).any()
    np.testing.assert_array_equal([mask.windows for mask in from_labels], [mask.windows for mask in from_rois])


def test_project_corrections_adapt_the_network(input_files, small_series, tmp_path):
    anchors = dilate_labels(small_series.labels) * (np.arange(8) == 2)[:, None, None]
    spinetrace.track(input_files[0], anchors=anchors, project=tmp_path / "corrected.spinetrace")
    adaptation = spinetrace.train(tmp_path / "corrected.spinetrace").prior.segmenter.adaptation
    assert adaptation.spine_count == 4
    assert adaptation.dice_after > adaptation.dice_before + 0.05
