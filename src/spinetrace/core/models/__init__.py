"""The observation and motion models of each object kind: a model for the frame, and a `Track` for one object.

Input: a frame and a shape prior. Output: initial curves, energy terms, evidence of presence, and segmentations.
"""
