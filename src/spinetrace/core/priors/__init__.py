"""Kernel density estimates over shapes and poses.

Input: aligned training shapes. Output: a `ShapePrior`, and the energy terms that are built from it.
"""
