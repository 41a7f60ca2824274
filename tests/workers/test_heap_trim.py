import os

import trio

from tests.harness.daemon import memory_of
from workers.heap_trim import INTERVAL_SECONDS, trim_heap


async def test_free_memory_below_a_live_block_is_returned(autojump_clock, nursery):
    # Each is too small to get a mapping of its own.
    blocks = [bytearray(b"x") * 100_000 for _ in range(1000)]
    del blocks[::2]
    before = memory_of(os.getpid(), "VmRSS")
    nursery.start_soon(trim_heap)
    await trio.sleep(INTERVAL_SECONDS + 1)
    assert before - memory_of(os.getpid(), "VmRSS") > 30e6
