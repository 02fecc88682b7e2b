"""Curves as signed distance functions, the energy terms that act on them, and their evolution.

Input: a shape space, energy terms and an initial state. Output: the state of minimum energy.
"""
