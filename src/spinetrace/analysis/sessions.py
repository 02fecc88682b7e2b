"""Groups frames into imaging sessions, and dates the sessions."""

import numpy as np

from spinetrace.core.numerics.compiled import Array

MINUTES_PER_DAY = 1440
_MAX_SESSION_GAP_MINUTES = 4 * 60  # a longer gap starts a new session, as in `Series.is_new_session`
_MIN_DAY_GAP_MINUTES = 14 * 60  # sessions at least this far apart are on different days, whatever the hour


def get_session_starts(minutes: Array) -> Array:
    """Return, for each frame, the index of the first frame of its imaging session.

    Parameters
    ----------
    minutes : ndarray, (frames,)
        The frame times, in increasing order.
    """
    is_start = np.diff(minutes, prepend=-np.inf) > _MAX_SESSION_GAP_MINUTES
    return np.asarray(np.flatnonzero(is_start)[is_start.cumsum() - 1])


def get_session_days(minutes: Array) -> Array | None:
    """Return the day of each frame's imaging session, in whole days from the first.

    Parameters
    ----------
    minutes : ndarray, (frames,)
        The frame times, in increasing order.

    Returns
    -------
    ndarray of float, (frames,), or None
        None if there is only one session, or if two sessions fall on the same day.
    """
    starts = get_session_starts(minutes)
    days = np.floor((minutes[starts] - minutes[0]) / MINUTES_PER_DAY + 0.5)
    is_new_session = np.diff(starts) > 0
    is_daily = (
        is_new_session.any()
        and (np.diff(minutes)[is_new_session] >= _MIN_DAY_GAP_MINUTES).all()
        and np.diff(days)[is_new_session].all()
    )
    return days if is_daily else None
