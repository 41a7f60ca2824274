"""Returns freed memory to the system.

By default glibc gives threads heaps of their own. Each grows to the largest transfer that it has
seen, and trimming leaves its free end resident.
"""

import ctypes

import trio

INTERVAL_SECONDS = 30
_M_ARENA_MAX = -8


def use_one_heap() -> None:
    """Call this before the first thread starts."""
    _call_glibc("mallopt", _M_ARENA_MAX, 1)


async def trim_heap() -> None:
    while True:
        await trio.sleep(INTERVAL_SECONDS)
        _call_glibc("malloc_trim", ctypes.c_size_t(0))


def _call_glibc(name: str, *arguments: object) -> None:
    """Other C libraries lack these functions."""
    if function := getattr(ctypes.CDLL(None), name, None):
        function(*arguments)
