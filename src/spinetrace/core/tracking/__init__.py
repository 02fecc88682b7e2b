"""The tracker, which works with any `TrackingModel`.

The inputs are seeds, anchors and a model. The output is a stream of the segmentations of each frame.
"""
