"""Training on the user's masks.

Input: masks in any orientation. Output: a `ShapePrior`.
"""
