"""The napari widgets, and the layers that display a project. Contains no numerical code."""
