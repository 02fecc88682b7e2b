"""Figures, overlay images and the HTML report."""
