from datetime import UTC, datetime, timedelta

import trio

EPOCH = datetime(2030, 1, 1, tzinfo=UTC)


def virtual_clock():
    """Wall time that follows Trio's clock."""
    return EPOCH + timedelta(seconds=trio.current_time())
