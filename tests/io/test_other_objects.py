"""Generic objects and groups, from files."""

import numpy as np
import PIL.Image
import pytest
import tifffile
from click.testing import CliRunner

import spinetrace
from spinetrace.cli import command_group
from spinetrace.datasets.shape_sets import generate_handwriting_set, render_with_noise
from spinetrace.io.exports import export_result, plan_export
from spinetrace.io.projects import open_project

TEST_WORD, *TRAINING_WORDS = generate_handwriting_set()[:10]


def run_command(*arguments):
    return CliRunner().invoke(command_group, list(map(str, arguments)), catch_exceptions=False).output


@pytest.mark.parametrize("objects", ["generic", "group"])
def test_train_and_track_images_without_a_pixel_size(tmp_path, compute_mean_dice, objects):
    grey_levels = np.array([0, 90, 255] if objects == "group" else [0, 255, 255], np.uint8)
    (tmp_path / "masks").mkdir()
    for index, word in enumerate(TRAINING_WORDS):
        PIL.Image.fromarray(grey_levels[word.labels[0]]).save(tmp_path / "masks" / f"{index}.png")
    noisy_image = render_with_noise(TEST_WORD.labels[0], 0.3, np.random.default_rng(0))
    PIL.Image.fromarray(np.clip(180 - 90 * noisy_image, 0, 255).astype(np.uint8)).save(tmp_path / "word.png")
    if objects == "group":
        true_labels = TEST_WORD.labels
        centres = TEST_WORD.centroids
    else:
        true_labels = TEST_WORD.labels > 0
        centres = [TEST_WORD.centroids.mean(0)]
    (tmp_path / "seeds.csv").write_text(
        "spine,frame,y,x\n" + "".join(f"{spine},0,{y},{x}\n" for spine, (y, x) in enumerate(centres, 1))
    )
    prior_path = tmp_path / "words.spineprior"
    project_path = tmp_path / "word.spinetrace"

    assert "Learned from 9" in run_command("train", tmp_path / "masks", "--objects", objects, "--out", prior_path)
    run_command(
        "track",
        tmp_path / "word.png",
        "--seeds",
        tmp_path / "seeds.csv",
        "--prior",
        prior_path,
        "--out",
        tmp_path,
        "--also",
        "report,xlsx",
        "--project",
        project_path,
    )

    labels = tifffile.imread(tmp_path / "labels.tif").reshape(true_labels.shape)
    assert compute_mean_dice(labels, true_labels) > 0.9
    project, _ = open_project(project_path)
    project.track_all_spines()
    project.run_pending_jobs()
    np.testing.assert_array_equal(spinetrace.Result(project).labels, labels)


@pytest.mark.parametrize(
    ("masks", "settings", "expected_message"),
    [
        ([TEST_WORD.labels > 0], {"objects": "generic"}, "at least 2"),
        ([word.labels > 0 for word in TRAINING_WORDS], {"objects": "group"}, "values 1 to n"),
        ([TEST_WORD.labels > 0, *(word.labels for word in TRAINING_WORDS)], {"objects": "group"}, "has 1 objects"),
        ([word.labels for word in TRAINING_WORDS], {"objects": "group", "time_points": "separate"}, "one length"),
        ([TEST_WORD.labels], {"objects": "generic", "augment": "perhaps"}, "on or off"),
    ],
)
def test_training_rejects_unsuitable_masks_and_settings(masks, settings, expected_message):

    with pytest.raises(spinetrace.InputError, match=expected_message):
        spinetrace.train(masks, **settings)


def test_each_label_is_a_generic_training_mask():
    assert spinetrace.train([TEST_WORD.labels], objects="generic").class_counts == {"object": 2}


def test_heads_and_necks_partition_the_labels(tmp_path, tracked_result):
    export_result(tracked_result, plan_export(tmp_path, ["heads", "necks"], []))
    labels, heads, necks = (tifffile.imread(tmp_path / f"{name}.tif") for name in ("labels", "heads", "necks"))
    np.testing.assert_array_equal(heads + necks, labels)
    assert 0 < np.count_nonzero(necks) < np.count_nonzero(heads)
