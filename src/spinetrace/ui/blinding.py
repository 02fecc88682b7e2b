"""Removes the names and times that would identify a series in a blind review."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_TIME_PATTERN = re.compile(
    r"\d{4}-\d\d-\d\d(?:[T ][\d:]+)?"
    r"|(?<!\w)[-+]?\d+(?:\.\d+)?(?:e[-+]\d+)? ?(?:s|seconds?|min|minutes?|h|hours?|d|days?)\b"
    r"|\b[Dd]ay ?\d+(?:\.\d+)?"
)


class Blinding:
    """The state of a blind review in one viewer. It persists across series, since errors can arrive late.

    Parameters
    ----------
    layer_list : Any
        The viewer's `layers`.
    """

    def __init__(self, layer_list: Any) -> None:
        self._layer_list = layer_list
        self.alias: str | None = None
        """The name that is shown for the open series during a blind review, and otherwise None."""
        self._paths: set[Path] = set()
        self._removed_layers: list[Any] = []

    @property
    def is_active(self) -> bool:
        """Whether a blind review is in progress."""
        return bool(self._paths)

    def add_paths(self, paths: Iterable[Path]) -> None:
        """Activate the blinding, and register paths for `redact_paths`.

        Parameters
        ----------
        paths : Iterable[Path]
            Files whose names would identify a series.
        """
        self._paths.update(paths)

    def remove_file_layers(self) -> None:
        """Remove, until `deactivate`, the layers that napari read from files: their tooltips show the file names."""
        for layer in [layer for layer in self._layer_list if layer.source.path]:
            self._layer_list.remove(layer)
            self._removed_layers.append(layer)

    def deactivate(self) -> None:
        """Stop redacting, and restore the removed layers as hidden layers."""
        self._paths.clear()
        while self._removed_layers:
            layer = self._removed_layers.pop()
            layer.visible = False
            self._layer_list.insert(0, layer)

    def redact_times(self, text: str) -> str:
        """Replace dates, day numbers and durations with "(hidden)".

        Parameters
        ----------
        text : str
            A message. It is returned unchanged if the blinding is inactive.
        """
        return _TIME_PATTERN.sub("(hidden)", text) if self.is_active else text

    def redact_paths(self, text: str, alias: str) -> str:
        """Replace each registered path, its directory and its file name.

        Parameters
        ----------
        text : str
            A message.
        alias : str
            The replacement.
        """
        names = {name for path in self._paths for name in (str(path), path.name)}
        names |= {str(path.absolute().parent) for path in self._paths}
        if not names:
            return text
        return re.sub("|".join(map(re.escape, sorted(names, key=len, reverse=True))), alias, text)
