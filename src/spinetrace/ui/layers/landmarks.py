"""The Landmarks layer: corresponding points that the user clicks to guide the registration."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from spinetrace.core.image.position import Position
from spinetrace.project import edits
from spinetrace.project.project import Project
from spinetrace.ui.layers.base import EditablePointsLayer
from spinetrace.ui.layers.factories import convert_to_pixels, create_points_layer


class LandmarksLayer(EditablePointsLayer):
    """Numbers the points of each frame from 1, in the order in which they were clicked."""

    def _create_layer(self, project: Project, image: Any) -> Any:
        text = {"string": "{number}", "color": "cyan", "anchor": "upper_left"}
        style = {"size": convert_to_pixels(0.6, project), "symbol": "x", "face_color": "cyan", "text": text}
        return create_points_layer("Landmarks", image, len(project.series.source_shape), "number", **style)

    def _write_points(self, layer: Any, project: Project) -> None:
        landmarks = sorted(project.state.landmarks.items())
        z = self._navigation.z
        layer.selected_data = set()
        layer.data = self._convert_to_layer_data(
            [(frame, z, position.y_px, position.x_px) for (_, frame), position in landmarks]
        )
        layer.features = pd.DataFrame({"number": np.array([number for (number, _), _ in landmarks], int)})

    def _apply_user_changes(self) -> None:
        counts_by_frame = Counter[int]()
        landmarks = {}
        for time_coordinate, *_, y, x in self._layer.data.tolist():
            frame = round(time_coordinate)
            counts_by_frame[frame] += 1
            landmarks[counts_by_frame[frame], frame] = Position.from_yx(y, x)
        self._document.apply_edit(edits.set_landmarks, landmarks)
