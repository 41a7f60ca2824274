"""Lets tasks take turns by a key, such as a user's id, and keeps nothing for keys at rest."""

from weakref import WeakValueDictionary

import trio


class Turns:
    def __init__(self, at_once: int = 1) -> None:
        self._at_once = at_once
        self._in_use: WeakValueDictionary[object, trio.Semaphore] = WeakValueDictionary()

    def __getitem__(self, key: object) -> trio.Semaphore:
        return self._in_use.setdefault(key, trio.Semaphore(self._at_once))
