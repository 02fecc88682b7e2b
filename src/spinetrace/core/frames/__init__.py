"""Decomposition of each frame into background, shafts and the residual image that contains the spines.

In: a `Series`. Out: a `RegisteredFrame` for each frame, and the `FrameMotion` between two frames.
"""
