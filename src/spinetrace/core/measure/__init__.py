"""Photometry and morphometry of segmented spines.

The inputs are segmentations and their frame. `measuring` takes the measurements of one frame, and `pooling` combines
those of all frames into volumes, neck lengths and classes.
"""
