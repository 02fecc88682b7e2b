"""Readers for image files, each of which returns a `LazyImage`, and parsers for tables, units and timestamps."""
