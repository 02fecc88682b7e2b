"""Sample data providers that napari.yaml registers. Each returns napari's (data, options, layer type) tuples."""

from typing import Any

from spinetrace.datasets import examples
from spinetrace.io.images import ImageSource, open_array
from spinetrace.io.sample import SAMPLE_IMAGE, SAMPLE_STACK
from spinetrace.ui.image_layers import LayerSource, get_layer_options

LayerDataList = list[tuple[Any, dict[str, Any], str]]


def load_sample_layers() -> LayerDataList:
    """Return the bundled sample series as an image layer."""
    return _build_layer_data(LayerSource.from_file(ImageSource(SAMPLE_IMAGE)))


def load_stack_layers() -> LayerDataList:
    """Return the bundled series of z-stacks as an image layer."""
    return _build_layer_data(LayerSource.from_file(ImageSource(SAMPLE_STACK)))


def load_synthetic_layers() -> LayerDataList:
    """Return the synthetic example as an image layer."""
    return _build_example_layer_data(examples.build_synthetic_example())


def load_hand_layers() -> LayerDataList:
    """Return the hand example as an image layer."""
    return _build_example_layer_data(examples.build_hand_example())


def load_handwriting_layers() -> LayerDataList:
    """Return the handwriting example as an image layer."""
    return _build_example_layer_data(examples.build_handwriting_example())


def _build_example_layer_data(example: examples.Example) -> LayerDataList:
    return _build_layer_data(
        LayerSource(example.name, open_array(example.frames), example=example, array=example.frames)
    )


def _build_layer_data(layer_source: LayerSource) -> LayerDataList:
    return [(layer_source.image.frames, get_layer_options(layer_source), "image")]
