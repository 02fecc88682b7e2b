"""The series, its working grid, and the segmentations of its frames.

In: the pixels of a frame. Out: binned pixels, the mask of missing data, the background and the noise model.
"""
