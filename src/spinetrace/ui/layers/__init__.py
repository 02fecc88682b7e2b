"""The napari layers that display a project, with a class for each."""
