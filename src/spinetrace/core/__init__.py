"""The numerical algorithms. This package imports neither napari nor Qt, and opens no file."""
