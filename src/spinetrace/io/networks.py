"""Model files: a network's ONNX graph, with its weights and the constants that were fitted to it."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

from spinetrace.core.detection.context_features import ContextFeatures
from spinetrace.core.detection.normalization import CONTEXT_LEVEL_OFFSETS
from spinetrace.core.networks.outline_inputs import CLASS_NAMES, WINDOW_SIDE, build_window
from spinetrace.core.networks.runtime import Network
from spinetrace.core.numerics.compiled import Array
from spinetrace.io.archive import ArchiveFormat
from spinetrace.io.headers import ModelHeader, NetworkKind

MODEL_FORMAT = ArchiveFormat("model", 1, ModelHeader)
MODEL_DIRECTORY = Path(__file__).with_name("models")


def get_model_path(network_kind: NetworkKind) -> Path:
    """Return the path of the built-in model file of `network_kind`."""
    return MODEL_DIRECTORY / f"{network_kind}.spinemodel"


@cache
def load_builtin_network(network_kind: NetworkKind) -> Network:
    """Return a network that ships with the package. It is read once per process.

    Parameters
    ----------
    network_kind : NetworkKind
        "detector" or "outline".
    """
    with MODEL_FORMAT.open_for_reading(get_model_path(network_kind)) as (_, arrays):
        return unpack_network(arrays, "")


def write_model(network: Network, network_kind: NetworkKind, path: Path) -> None:
    """Validate a network, and write its model file atomically.

    Parameters
    ----------
    network : Network
        Graph and constants.
    network_kind : NetworkKind
        Selects the shapes that `network` must have.
    path : Path
        The .spinemodel file.
    """
    check_network(network, network_kind)
    with MODEL_FORMAT.stage_file(path, {"kind": network_kind}, pack_network(network, "")):
        pass


def pack_network(network: Network, prefix: str) -> dict[str, Array]:
    """Return a network as arrays, by stored key.

    Parameters
    ----------
    network : Network
        Its graph is stored as uint8 under "graph", and its constants under their names.
    prefix : str
        Prepended to every key.
    """
    arrays = {"graph": np.frombuffer(network.graph, np.uint8), **network.constants}
    return {prefix + name: array for name, array in arrays.items()}


def unpack_network(arrays: Mapping[str, Array], prefix: str) -> Network:
    """Deserialize what `pack_network` returned.

    Parameters
    ----------
    arrays : Mapping[str, ndarray]
        Arrays by stored key.
    prefix : str
        Keys that do not start with it are ignored.
    """
    constants = {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
    return Network(constants.pop("graph").tobytes(), constants)


def check_network(network: Network, network_kind: NetworkKind) -> int:
    """Run a network once on a dummy input, to validate its shapes.

    Parameters
    ----------
    network : Network
        Possibly read from an untrusted file.
    network_kind : NetworkKind
        Selects the expected shapes.

    Returns
    -------
    int
        The number of features that fine-tuning fits weights for.

    Raises
    ------
    ValueError
        If the outputs or the constants do not match `network_kind`.
    """
    expected_shapes: dict[str, tuple[int, ...]]
    if network_kind == "detector":
        features, logits = network.run(np.zeros((1, len(CONTEXT_LEVEL_OFFSETS), 32, 32)))
        feature_count = features.shape[1] + len(ContextFeatures._fields)
        is_valid = logits.shape == (1, 4, 16, 16) and features.shape[2:] == (16, 16)
        expected_shapes = {"context_weights": (len(ContextFeatures._fields),), "threshold_logit": ()}
    else:
        features, logits = network.run(build_window(np.ones((3, WINDOW_SIDE, WINDOW_SIDE)))[None])
        feature_count = features.shape[1] + 1
        is_valid = logits.shape == (1, 1 + len(CLASS_NAMES)) and features.shape[2:] == (WINDOW_SIDE, WINDOW_SIDE)
        readout_shape = max(len(network.constants["readouts"]), 1), feature_count
        expected_shapes = {"readouts": readout_shape, "dice_weights": (4,), "dice_sigma": ()}
    for name, shape in expected_shapes.items():
        is_valid &= network.constants[name].shape == shape and bool(np.isfinite(network.constants[name]).all())
    if not is_valid:
        raise ValueError(f"The {network_kind} network's outputs or constants have the wrong shapes.")
    return int(feature_count)
