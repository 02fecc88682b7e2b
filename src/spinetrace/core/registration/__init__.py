"""Rigid and non-rigid registration of two images on the working grid.

The result is a `Warp`, which is applied to coordinates. The pixels that are measured are never resampled.
"""
