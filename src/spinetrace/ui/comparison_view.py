"""Compares the outline network's predictions on the user's spines before and after fine-tuning."""

from collections.abc import Sequence

from qtpy.QtCore import QSize
from qtpy.QtGui import QIcon, QImage, QPixmap
from qtpy.QtWidgets import QListWidget, QListWidgetItem

from spinetrace.core.priors.masks import Comparison
from spinetrace.plotting.overlays import render_comparison

_THUMBNAIL_SIZE_PX = 74  # screen pixels
_MAX_SPINE_COUNT = 60


class ComparisonView(QListWidget):
    """Gallery with a pair of thumbnails per spine. Hidden while it is empty."""

    def __init__(self) -> None:
        super().__init__()
        self.setToolTip(
            "Your outline is white. Left, in orange: the built-in network's. Right, in green: that of the network "
            "adapted to your other spines. The lowest Dice comes first."
        )
        self.setViewMode(QListWidget.ViewMode.IconMode)
        self.setMovement(QListWidget.Movement.Static)
        self.setResizeMode(QListWidget.ResizeMode.Adjust)
        self.setSelectionMode(QListWidget.SelectionMode.NoSelection)
        self.setIconSize(QSize(2 * _THUMBNAIL_SIZE_PX, _THUMBNAIL_SIZE_PX))
        self.setMinimumHeight(2 * _THUMBNAIL_SIZE_PX + 50)
        self.hide()

    def set_comparisons(self, comparisons: Sequence[Comparison]) -> None:
        """Replace the gallery's contents.

        Parameters
        ----------
        comparisons : Sequence[Comparison]
            One per spine. Those with the lowest Dice coefficient after fine-tuning are shown, lowest first.
        """
        self.clear()
        for comparison in sorted(comparisons, key=lambda item: item.compute_dice()[1])[:_MAX_SPINE_COUNT]:
            thumbnail = render_comparison(comparison, _THUMBNAIL_SIZE_PX)
            image = QImage(thumbnail.tobytes(), *thumbnail.size, 3 * thumbnail.width, QImage.Format.Format_RGB888)
            builtin_dice, adapted_dice = comparison.compute_dice()
            self.addItem(
                QListWidgetItem(QIcon(QPixmap.fromImage(image.copy())), f"Dice {builtin_dice:.2f} → {adapted_dice:.2f}")
            )
        self.setVisible(bool(comparisons))
