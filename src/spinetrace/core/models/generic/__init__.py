"""The model of objects other than spines, alone or in coupled groups. They have no shaft and need no pixel size.

Input: a `Series` and a shape prior. Output: segmentations.
"""
