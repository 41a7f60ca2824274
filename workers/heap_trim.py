"""Returns freed memory to the system.

glibc keeps a heap for each of several threads, and by itself gives back only the free end of each.
After an hour of file transfers, more than half of those heaps is free and still resident.
"""

import ctypes

import trio

INTERVAL_SECONDS = 30


async def trim_heaps() -> None:
    # Other C libraries have no such function.
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)
    while True:
        await trio.sleep(INTERVAL_SECONDS)
        malloc_trim(ctypes.c_size_t(0))
