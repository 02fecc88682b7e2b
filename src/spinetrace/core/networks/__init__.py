"""The neural networks: one runtime for ONNX graphs, and the inputs and outputs of the outline network."""
