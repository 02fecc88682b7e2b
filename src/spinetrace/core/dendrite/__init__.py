"""Tracing and modelling of dendritic shafts.

The input is a background-subtracted image. The outputs are centre lines, and maps of the shafts' modelled intensity,
of the distance to their edge, and of their local brightness.
"""
