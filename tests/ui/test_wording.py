import numpy as np
import tifffile
from napari.utils.notifications import notification_manager


def test_notes_and_errors_name_controls(user, small_series, tmp_path):
    tifffile.imwrite(tmp_path / "plain.tif", small_series.frames)
    tifffile.imwrite(tmp_path / "mask.tif", np.pad(np.ones((12, 8), np.uint8), 10))
    with notification_manager:
        user.dock.open_file(tmp_path / "plain.tif")
        user.dock.prior_page.add_files([tmp_path / "mask.tif"])
        user.wait_until_idle()
        notices = " ".join(record.message for record in notification_manager.records)
    for text in (user.visible_text, notices):
        assert "ZYX in the Axes box" in text
        assert "the File pixels box" in text
        assert "--" not in text


def test_reader_warning_is_shown_as_a_notification(user, input_files, tmp_path):
    (tmp_path / "Results.csv").write_text(" ,Area,Mean,X,Y\n1,0,120,3.2,4.1\n")
    user.dock.open_file(input_files[0])
    with notification_manager:
        user.dock.find_page.load_seeds(tmp_path / "Results.csv")
        assert any("first frame" in record.message for record in notification_manager.records)
