"""A project: its state, its edits with their history, and the scheduler of pending tracking.

In: the user's actions and the tracker's segmentations. Out: tracking jobs and the current state.
"""
