"""Packs a trained graph and its constants into the package's model file. It needs no PyTorch."""

import argparse
from pathlib import Path

import numpy as np

from spinetrace.core.networks.runtime import Network
from spinetrace.io.networks import get_model_path, load_builtin_network, write_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("kind", choices=["detector", "outline"])
parser.add_argument("directory", type=Path, help="of a training run. Each NAME.npy in it replaces that constant")
arguments = parser.parse_args()
constants = dict(load_builtin_network(arguments.kind).constants)
constants |= {path.stem: np.load(path) for path in arguments.directory.glob("*.npy")}
network = Network((arguments.directory / "network.onnx").read_bytes(), constants)
write_model(network, arguments.kind, get_model_path(arguments.kind))
