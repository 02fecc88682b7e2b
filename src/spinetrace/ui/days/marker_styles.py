"""Marker shapes and colours by fate and state. Shape repeats the colour, and the palette is colour-blind safe."""

from qtpy.QtCore import QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QPainter, QPen, QPolygonF

FATE_COLOURS = {
    "stable": QColor("#56b4e9"),
    "new": QColor("#2fd08f"),
    "lost": QColor("#ff6a3d"),
    "transient": QColor("#f0e442"),
    "": QColor("#9098a0"),
}
"""Marker colour by fate. The empty fate stands for spines that are not counted."""
FATE_SYMBOLS = {"stable": "●", "new": "▲", "lost": "▼", "transient": "◆", "": "●"}
REVIEW_COLOUR = QColor("#e8833a")
_POLYGON_VERTICES = {
    "new": [(0, -1.5), (1.3, 0.85), (-1.3, 0.85)],
    "lost": [(0, 1.5), (1.3, -0.85), (-1.3, -0.85)],
    "transient": [(0, -1.3), (1.3, 0), (0, 1.3), (-1.3, 0)],
}


def draw_marker(painter: QPainter, centre: QPointF, radius: float, fate: str, state: str) -> None:
    """Draw the symbol of a spine's fate and state.

    Parameters
    ----------
    painter : QPainter
        Active painter. Its pen is replaced.
    centre : QPointF
        Centre of the marker, in screen pixels.
    radius : float
        Radius of the marker, in screen pixels.
    fate : str
        Key of `FATE_COLOURS`. Selects the colour and the shape.
    state : str
        State of the spine. The symbol is filled if "present", hollow if "absent", and otherwise a question mark.
    """
    painter.setPen(QPen(FATE_COLOURS[fate], 1))
    painter.setBrush(FATE_COLOURS[fate] if state == "present" else Qt.BrushStyle.NoBrush)
    if state == "unobservable":
        box = QRectF(centre.x() - 3 * radius, centre.y() - 3 * radius, 6 * radius, 6 * radius)
        painter.drawText(box, Qt.AlignmentFlag.AlignCenter, "?")
    elif fate in _POLYGON_VERTICES:
        painter.drawPolygon(QPolygonF([centre + QPointF(x, y) * radius for x, y in _POLYGON_VERTICES[fate]]))
    else:
        painter.drawEllipse(centre, radius, radius)
    painter.setBrush(Qt.BrushStyle.NoBrush)


def format_legend() -> str:
    """Return the legend of the markers as Qt rich text."""
    names = {fate: fate or "not counted" for fate in FATE_COLOURS}
    entries = [
        f'<span style="color: {FATE_COLOURS[fate].name()}">{FATE_SYMBOLS[fate]}</span> {name}'
        for fate, name in names.items()
    ]
    return " &nbsp; ".join([*entries, "○&nbsp;absent", "?&nbsp;unobservable"])
