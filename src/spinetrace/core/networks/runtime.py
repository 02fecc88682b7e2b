"""Runs a network's ONNX graph through OpenCV."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field

import cv2
import numpy as np

from spinetrace.core.numerics.compiled import Array

OUTPUT_NAMES = ("features", "logits")


@dataclass(frozen=True, eq=False)
class Network:
    """A graph with its weights, and the constants that were fitted to it.

    Attributes
    ----------
    graph : bytes
        ONNX, with one (N, channels, H, W) float32 input and the outputs `OUTPUT_NAMES`.
    constants : mapping of str to ndarray
        By name, such as the linear readouts and the calibration.
    """

    graph: bytes = field(repr=False)
    constants: Mapping[str, Array] = field(default_factory=dict)
    _idle_nets: list[cv2.dnn.Net] = field(default_factory=list, repr=False)
    """An OpenCV net owns its buffers, so each concurrent call needs a separate one."""
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    def run(self, windows: Array) -> tuple[Array, Array]:
        """Run the forward pass. This method is thread-safe.

        Parameters
        ----------
        windows : (N, channels, H, W) ndarray
            Converted to float32.

        Returns
        -------
        features, logits : float32 ndarray
            With N as the first axis. The graph determines the others.
        """
        with self._lock:
            net = self._idle_nets.pop() if self._idle_nets else self._load_net()
        net.setInput(np.ascontiguousarray(windows, np.float32))
        features, logits = net.forward(OUTPUT_NAMES)
        self._idle_nets.append(net)
        return features, logits

    def release_buffers(self) -> None:
        """Free the activations of the last inputs, which for a large tile take about 100 MB in each thread."""
        with self._lock:
            self._idle_nets.clear()

    def __reduce__(self) -> tuple[type[Network], tuple[bytes, Mapping[str, Array]]]:
        """Pickle without the OpenCV nets and the lock, which worker processes create again."""
        return Network, (self.graph, self.constants)

    def _load_net(self) -> cv2.dnn.Net:
        return cv2.dnn.readNetFromONNX(np.frombuffer(self.graph, np.uint8))
