import shutil

import pandas as pd
import psutil
import pytest
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QAbstractButton, QApplication, QComboBox, QLabel, QLineEdit, QListWidget, QWidget

from spinetrace.core.errors import InputError
from spinetrace.project import edits
from spinetrace.study.manifest import Manifest
from spinetrace.study.row_directory import RowDirectory
from spinetrace.study.sheet import read_rows


@pytest.fixture
def study_directory(tmp_path, input_files):
    """A processed study of two series. The second has a seed on the background, and so a lower confidence."""
    for name in ("secret-a", "secret-b"):
        shutil.copy(input_files[0], tmp_path / f"{name}.tif")
    background_seed = pd.DataFrame([{"spine": 9, "frame": 0, "y": 8, "x": 8}])
    pd.concat([pd.read_csv(input_files[1]), background_seed]).to_csv(tmp_path / "more.csv", index=False)
    sheet = tmp_path / "sheet.csv"
    sheet.write_text("image,seeds,group\nsecret-a.tif,seeds.csv,secret wt\nsecret-b.tif,more.csv,secret ko")
    rows = read_rows(sheet)
    manifest = Manifest(by=["group"])
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    manifest.assign_directories(rows, output_directory)
    manifest.write(output_directory)
    for name, row in zip(manifest.series, rows, strict=True):
        assert RowDirectory(output_directory / name).update(row.parse_options()) is None
    return output_directory


def get_window_text(user):
    texts = [layer.name for layer in user.viewer.layers]
    for widget in user.dock.window().findChildren(QWidget):
        texts += [widget.toolTip(), widget.windowTitle()]
        if isinstance(widget, QLabel | QAbstractButton | QLineEdit):
            texts.append(widget.text())
        elif isinstance(widget, QListWidget):
            texts += [widget.item(index).text() for index in range(widget.count())]
        elif isinstance(widget, QComboBox):
            texts += [widget.itemText(index) for index in range(widget.count())]
    return "\n".join(texts)


def wait_for_batch(user):
    user.wait_until(lambda: not user.dock.study_page.batch_process.is_running)
    user.wait_until_idle()


def test_study_review_saves_edits_and_supports_blinding(user, study_directory):
    page = user.dock.study_page
    workspace = user.workspace
    user.dock.show_page(page)
    page.open_study(study_directory)
    user.wait_until_idle()
    assert workspace.display.layer.name == "secret-b"
    assert "secret ko" in get_window_text(user)
    workspace.document.apply_edit(edits.set_exclusion, 9, "nothing there")
    user.click_button(page.next_button)
    assert (workspace.display.layer.name, page.progress_label.text()) == ("secret-a", "1 of 2 reviewed.")

    page.blind_checkbox.click()
    user.wait_until_idle()
    assert workspace.display.image_source.path.stem == "secret-a"  # the only unreviewed series
    for view in (user.dock.days_page, page):
        user.dock.show_page(view)
        user.wait_until_idle()
        assert "secret" not in get_window_text(user)
    assert not user.dock.export_page.isEnabled()
    workspace.notifier.report_error(InputError(f"Cannot read {workspace.display.image_source.path}."))
    assert user.dock.status_label.text() == f"Cannot read {workspace.blinding.alias}."
    workspace.document.apply_edit(edits.set_exclusion, 1, "axon")
    user.click_button(page.update_button)
    wait_for_batch(user)
    assert not page.groups_page.plot_view.rendering
    assert not page.tabs.isTabVisible(page.tabs.indexOf(page.groups_page))
    assert "secret" not in get_window_text(user)
    table = pd.read_csv(study_directory / "measurements.csv").dropna(subset="excluded")
    assert set(zip(table.group, table.excluded, strict=True)) == {("secret ko", "nothing there"), ("secret wt", "axon")}

    page.blind_checkbox.click()
    assert workspace.display.layer.name == "secret-a"
    assert user.dock.export_page.isEnabled()
    user.wait_until_idle()
    assert "Fewer than 3 series" in page.groups_page.comparisons_label.text()
    for is_corrected in (False, True):
        page.tabs.setCurrentWidget(page.series_page)
        if is_corrected:
            workspace.document.apply_edit(edits.set_exclusion, 2, "axon")
        page.tabs.setCurrentWidget(page.groups_page)
        user.wait_until_idle()
        assert page.groups_page.outdated_label.isVisible() == is_corrected


def test_batch_runs_from_image_files_to_group_plots(user, input_files, tmp_path):
    for name in ("wt/m1/a.tif", "ko/m2/b.tif"):
        (tmp_path / "data" / name).parent.mkdir(parents=True)
        shutil.copy(input_files[0], tmp_path / "data" / name)
    page = user.dock.study_page
    qtbot = user.qtbot
    output_directory = tmp_path / "out"
    sheet_page = page.sheet_page
    table = page.sheet_page.table
    user.dock.show_page(page)
    user.click_button(sheet_page.run_button)
    assert "no rows" in user.dock.status_label.text()
    for _ in range(2):
        sheet_page.add_series(tmp_path / "data")
        user.wait_until_idle()
    table.selectColumn(4)
    qtbot.keyClick(table, "3")
    qtbot.keyClick(table.findChild(QLineEdit), Qt.Key.Key_Return)
    user.wait_until_idle()
    sheet_page.add_column("seeds")
    QApplication.clipboard().setText(f"{input_files[1]}\n{input_files[1]}\n")
    qtbot.keyClick(table, "V", Qt.KeyboardModifier.ControlModifier)
    sheet_page.worker_count_box.setValue(1)
    sheet_page.run_batch(output_directory)
    assert (output_directory / "sheet.csv").read_text().splitlines()[1:] == [
        "../data/ko/m2/b.tif,ko,m2,,3,,../seeds.csv",
        "../data/wt/m1/a.tif,wt,m1,,3,,../seeds.csv",
    ]
    user.wait_until(lambda: page.progress_bar.maximum() == 2)
    user.click_button(page.cancel_button)
    wait_for_batch(user)
    assert "Stopped" in user.dock.status_label.text()
    assert not (output_directory / "comparisons.csv").exists()
    user.click_button(sheet_page.run_button)
    wait_for_batch(user)
    assert (page.series_list.count(), page.groups_page.plot_box.currentText()) == (2, "change-distant")
    user.wait_until(lambda: page.groups_page.plot_view.rendering)
    assert "needs 3 animals for a p-value: ko has 1, wt has 1" in page.messages_view.toPlainText()

    user_sheet_text = (output_directory / "sheet.csv").read_text() + "\n"
    (output_directory / "sheet.csv").write_text(user_sheet_text)
    table.item(0, 1).setText("mutant")
    sheet_page.group_columns_field.setText("litter")
    user.click_button(sheet_page.run_button)
    assert "no column litter" in user.dock.status_label.text()
    sheet_page.group_columns_field.clear()
    user.click_button(sheet_page.run_button)
    user.click_button(page.cancel_button)
    wait_for_batch(user)
    assert (output_directory / "sheet.csv").read_text() == user_sheet_text
    assert "mutant" in (output_directory / "sheet-2.csv").read_text()


def test_closing_the_dock_terminates_its_batch(user, input_files, tmp_path):
    page = user.dock.study_page
    page.sheet_page.add_series(input_files[0])
    user.wait_until_idle()
    page.sheet_page.run_batch(tmp_path / "out")
    (process,) = [child for child in psutil.Process().children() if f"--out={tmp_path / 'out'}" in child.cmdline()]
    user.viewer.window.remove_dock_widget(user.dock_widget)
    user.dock.deleteLater()
    user.qtbot.waitUntil(lambda: not process.is_running())
