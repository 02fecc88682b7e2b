import shutil

import numpy as np
import PIL.Image
import pytest
import tifffile

import spinetrace
from spinetrace import InputError
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.priors.masks import TrainingMask
from spinetrace.core.training.spines import align_spines, flip_alignment
from spinetrace.datasets.spine_shapes import SpineShape
from spinetrace.io.exports import export_result, plan_export
from spinetrace.io.priors import load_builtin_prior, read_prior
from spinetrace.io.training_masks import read_masks

PIXEL_SIZE_UM = 0.04


def render_spine_mask(shape, angle):
    y, x = (np.indices((160, 160)) - 80) * PIXEL_SIZE_UM
    return shape.contains_points(y * np.cos(angle) + x * np.sin(angle), x * np.cos(angle) - y * np.sin(angle))


@pytest.fixture
def mask_directory(tmp_path):
    rng = np.random.default_rng(1)
    for name in ("mushroom", "thin"):
        (tmp_path / "masks" / name).mkdir(parents=True)
        for index in range(16):
            mask = render_spine_mask(SpineShape.from_rng(rng, name), rng.uniform(0, 7))
            PIL.Image.fromarray(mask if index % 2 else ~mask).save(tmp_path / "masks" / name / f"{index}.png")
    return tmp_path / "masks"


def test_prior_trained_on_a_directory_is_saved_and_used_for_tracking(
    mask_directory, small_series, tracked_result, tmp_path, compute_mean_dice
):
    training = spinetrace.train(mask_directory, pixel_size=PIXEL_SIZE_UM, out=tmp_path / "lab.spineprior")
    assert training.class_counts == {"mushroom": 16, "thin": 16}
    assert training.blend == 0
    assert 0.7 < training.overlap < 0.95
    np.testing.assert_array_equal(read_prior(tmp_path / "lab.spineprior").before, training.prior.before)
    labels = spinetrace.track(
        small_series.frames, small_series.seeds.round(), pixel_size=0.08, prior=tmp_path / "lab.spineprior"
    ).labels
    assert compute_mean_dice(labels, small_series.labels) > 0.82
    assert not np.array_equal(labels, tracked_result.labels)


def test_zip_archive_gives_the_masks_of_its_directory(mask_directory, tmp_path):
    archive_path = tmp_path / shutil.make_archive(str(tmp_path / "packed"), "zip", mask_directory)
    summaries = [
        sorted((mask.class_name, mask.frames[0].sum()) for mask in read_masks([path], PIXEL_SIZE_UM))
        for path in (mask_directory, archive_path)
    ]
    assert summaries[0] == summaries[1]


def test_mask_sequences_are_read_from_labels_or_rois(tracked_result, tmp_path):
    export_result(tracked_result, plan_export(tmp_path, ["rois"], []))
    label_masks = read_masks([tmp_path / "labels.tif"], None)
    roi_masks = read_masks([tmp_path / "RoiSet.zip"], 0.08)
    assert [len(mask.frames) for mask in label_masks] == [8] * 4
    np.testing.assert_equal([mask.frames for mask in label_masks], [mask.frames for mask in roi_masks])
    training = spinetrace.train(tracked_result.labels, pixel_size=0.08)
    assert 0.5 < training.blend < 0.8
    assert len(training.prior.representatives) > 400


def test_masks_are_aligned_head_up_and_can_be_flipped():
    rng = np.random.default_rng(2)
    angles = rng.uniform(-np.pi, np.pi, 12)
    masks = [
        TrainingMask(
            "", [Patch.from_mask(render_spine_mask(SpineShape.from_rng(rng, "thin"), angle)).values], PIXEL_SIZE_UM
        )
        for angle in angles
    ]
    aligned = align_spines(masks, load_builtin_prior())
    assert np.cos([alignment.pose.angle for alignment in aligned] - angles).min() > 0.9
    assert np.cos(flip_alignment(aligned[0], load_builtin_prior()).pose.angle - angles[0]) < -0.6


def test_invalid_masks_are_rejected(mask_directory, tmp_path):
    with pytest.raises(InputError, match="pixel_size="):
        spinetrace.train(mask_directory)
    with pytest.raises(InputError, match="no spine"):
        spinetrace.train(mask_directory, pixel_size=1)
    with pytest.raises(InputError, match="one of the inputs"):
        spinetrace.train(mask_directory, pixel_size=PIXEL_SIZE_UM, out=mask_directory / "thin" / "1.png")
    tifffile.imwrite(tmp_path / "empty.tif", np.zeros((9, 9), np.uint8))
    with pytest.raises(InputError, match="holds no masks"):
        spinetrace.train(tmp_path / "empty.tif", pixel_size=PIXEL_SIZE_UM)
    (mask_directory / "thin" / "3.png").write_bytes(b"broken")
    with pytest.raises(InputError, match=r"3\.png"):
        spinetrace.train(mask_directory, pixel_size=PIXEL_SIZE_UM)


def test_tiff_with_several_mask_series_is_rejected(tmp_path, small_series):
    for labels in small_series.labels[:2]:
        tifffile.imwrite(tmp_path / "masks.tif", labels, append=True)
    with pytest.raises(spinetrace.InputError, match="several series"):
        spinetrace.train(tmp_path / "masks.tif", pixel_size=small_series.pixel_size)
