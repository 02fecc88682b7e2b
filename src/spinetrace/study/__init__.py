"""Batch analysis of a study: a sheet of series, tracked in parallel, with combined tables and statistics."""
