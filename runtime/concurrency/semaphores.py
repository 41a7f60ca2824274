"""Additions to Trio's locks and semaphores."""

from weakref import WeakValueDictionary

import trio


class KeyedSemaphores:
    """A semaphore for each key, such as a user's id. Nothing is kept for a key at rest."""

    def __init__(self, at_once: int = 1) -> None:
        self._at_once = at_once
        self._in_use: WeakValueDictionary[object, trio.Semaphore] = WeakValueDictionary()

    def __getitem__(self, key: object) -> trio.Semaphore:
        return self._in_use.setdefault(key, trio.Semaphore(self._at_once))


async def acquire(lock: trio.Lock | trio.StrictFIFOLock) -> None:
    """Take a lock. A free one costs no turn of the scheduler, so this may be no checkpoint."""
    if lock.locked():
        await lock.acquire()
    else:
        lock.acquire_nowait()
