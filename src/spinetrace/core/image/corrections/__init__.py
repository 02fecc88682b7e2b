"""Corrections of acquisition artifacts, which `Series` applies to the pixels as it reads them.

Each is estimated from the data and applied only on clear evidence. Pixels move by whole numbers or become NaN, so the
noise and the saturation are preserved, and labels map back to the source exactly.
"""
