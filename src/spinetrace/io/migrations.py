"""Migrates priors and projects from earlier format versions to the current one."""

from typing import Any

import numpy as np

from spinetrace.core.models.spine.shape_grid import GRID_SHAPE
from spinetrace.core.networks.runtime import OUTPUT_NAMES
from spinetrace.core.numerics.compiled import Array

ArchiveData = tuple[dict[str, Any], dict[str, Array]]
_FORMAT_2_DEFAULTS = ("loss_rate", 0.01), ("blur", 0.14)  # settings that are now estimated from the data
_FORMAT_3_GRID_SHAPE = 44, 29
_FORMAT_3_CONSTANTS = {"context_weights": [0.0, 1.5, 0.0, -0.75, -1.8, -2.2, -0.3, 0.15], "threshold_logit": 0.05}


def migrate_archive(header: dict[str, Any], arrays: dict[str, Array]) -> ArchiveData:
    """Return the header and the arrays of a prior or a project in the current format.

    Parameters
    ----------
    header : dict[str, Any]
        Raw JSON header. Its `version` selects the migrations, and is not updated.
    arrays : dict[str, ndarray]
        Arrays by stored key. Not modified.
    """
    if header["version"] < 3:
        header, arrays = _add_format_2_entries(header, arrays)
    if header["version"] < 4:
        arrays = _convert_format_3_arrays(arrays, "" if header["format"] == "spinetrace-prior" else "prior/")
    return header, arrays


def _add_format_2_entries(header: dict[str, Any], arrays: dict[str, Array]) -> ArchiveData:
    """Add the entries that format 2 introduced, keeping those that the file has."""
    prior_defaults = {"habit": None, "parts": 1}
    if header["format"] == "spinetrace-prior":
        return prior_defaults | header, arrays
    segmentation_count = len(arrays["outlines/keys"])
    table_names = ("classes", "measures", "depths")
    array_defaults: dict[str, Array] = {f"outlines/{name}": np.empty((segmentation_count, 0)) for name in table_names}
    array_defaults |= {"voxels/boxes": np.zeros((segmentation_count, 4), np.int32), "voxels/values": np.empty(0, bool)}
    header_defaults: dict[str, Any] = {name: [] for name in (*table_names, "landmarks")} | {"experiment": None}
    extended_entries = {
        "image": {"z_step": None, "more": []} | header["image"],
        "prior": prior_defaults | header["prior"],
        # A value equal to the old default was not chosen by the user.
        "settings": {
            name: value for name, value in header["settings"].items() if (name, value) not in _FORMAT_2_DEFAULTS
        },
        "seeds": [[*seed, None][:5] for seed in header["seeds"]],
        "training": [{"objects": "spine"} | mask for mask in header["training"]],
    }
    return header_defaults | header | extended_entries, array_defaults | arrays


def _convert_format_3_arrays(arrays: dict[str, Array], prefix: str) -> dict[str, Array]:
    """Format 4 stores a detector as a graph with its constants, and has a longer shape grid."""
    arrays = dict(arrays)
    layer_prefix = f"{prefix}network/"
    layers = {name.removeprefix(layer_prefix): arrays[name] for name in arrays if name.startswith(layer_prefix)}
    if layers:
        arrays[f"{prefix}detector/graph"] = np.frombuffer(_build_format_3_graph(layers), np.uint8)
        arrays |= {f"{prefix}detector/{name}": np.array(value) for name, value in _FORMAT_3_CONSTANTS.items()}
    if "training/distances" in arrays:
        distances = arrays["training/distances"].reshape(-1, *_FORMAT_3_GRID_SHAPE)
        steps = np.arange(1, GRID_SHAPE[0] - _FORMAT_3_GRID_SHAPE[0] + 1, dtype=np.float32)[:, None]
        arrays["training/distances"] = np.concatenate([distances, np.hypot(distances[:, -1:].clip(0), steps)], axis=1)
    return arrays


def _build_format_3_graph(layers: dict[str, Array]) -> bytes:
    """Return the ONNX graph of format 3's U-Net, whose weights are (rows, columns, inputs, outputs)."""
    from onnx import TensorProto, helper, numpy_helper  # slow to import, and only this migration needs it

    nodes = []
    constants = [numpy_helper.from_array(np.array([1, 1, 2, 2], np.float32), "scales")]

    def add_node(operator: str, inputs: list[str], output: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def add_convolution(name: str, source: str, output: str) -> str:
        weight = layers[f"{name}.weight"].astype(np.float32).transpose(3, 2, 0, 1)
        constants.append(numpy_helper.from_array(weight, f"{name}.weight"))
        constants.append(numpy_helper.from_array(layers[f"{name}.bias"].astype(np.float32), f"{name}.bias"))
        size = weight.shape[2]
        stride = 2 if name.startswith("down") else 1
        attributes = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [(size - stride) // 2] * 4}
        return add_node("Conv", [source, f"{name}.weight", f"{name}.bias"], output, **attributes)

    def add_layer(name: str, source: str) -> str:
        return add_node("Relu", [add_convolution(name, source, f"{name}.linear")], name)

    feature_maps = "windows"
    for scale in range(4):
        feature_maps = add_layer(f"across{scale}", add_layer(f"down{scale}", feature_maps))
    for scale in reversed(range(3)):
        resize_attributes = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        feature_maps = add_node(
            "Resize", [add_layer(f"narrow{scale}", feature_maps), "", "scales"], f"resized{scale}", **resize_attributes
        )
        feature_maps = add_layer(f"up{scale}", add_node("Add", [feature_maps, f"across{scale}"], f"sum{scale}"))
    add_convolution("outputs", add_layer("features", feature_maps), "logits")
    windows, *outputs = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [f"{name}_{axis}" for axis in "ncyx"])
        for name in ("windows", *OUTPUT_NAMES)
    )
    graph = helper.make_graph(nodes, "detector", [windows], outputs, constants)
    return bytes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString())
