"""Spine detection with a small U-Net, and inference of the sessions in which each spine is present.

The input is a `SeriesModel`. The output is a `SiteDetections`, with one site for each candidate spine.
"""
