"""The model of dendritic spines: fluorescent, blurred, attached to a shaft, and close to other spines.

Input: a `SeriesModel` and a shape prior. Output: measured segmentations.
"""
