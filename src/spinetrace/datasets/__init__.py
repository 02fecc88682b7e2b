"""Simulators with exact ground truth, and generated equivalents of the data sets in the source publications.

Input: a recipe with a random seed. Output: frames, label images and tables.
"""
