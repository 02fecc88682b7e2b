"""The Days view: every day side by side, and the table of spines by day."""
