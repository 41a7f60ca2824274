"""Counts of work, which show how it grows without timing anything."""

import sys


def calls_in(work, *arguments):
    """How many functions `work` calls in this thread, built-in ones included."""
    events, earlier = [], sys.getprofile()
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        work(*arguments)
    finally:
        sys.setprofile(earlier)
    return events.count("call") + events.count("c_call")


def sql_steps_in(transaction, work, *arguments):
    """What `work` returns, and how many steps SQLite takes for it."""
    steps = []
    transaction._connection.set_progress_handler(lambda: bool(steps.append(1)), 1)
    try:
        return work(transaction, *arguments), len(steps)
    finally:
        transaction._connection.set_progress_handler(None)
