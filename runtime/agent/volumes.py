"""In a Pod's second container: writes read-only inputs, and reads a dead agent's outputs."""

from __future__ import annotations

import os
import sys

from runtime.agent import confine, helper, link
from runtime.agent.loop import Loop
from runtime.agent.outputs import Outputs
from runtime.agent.records import Reply


def main() -> None:
    os.umask(0o022)
    loop = Loop()
    outputs = Outputs(loop)
    operations: link.Operations = {
        "configure": _nothing_runs,
        "halt": _nothing_runs,
        "write_input": _write_input,
        "scan": outputs.scan,
        "read_chunk": outputs.read_chunk,
        "hash_file": outputs.hash_file,
    }

    def beat() -> None:
        os.write(2, b"\n")
        loop.call_later(helper.HEARTBEAT_SECONDS, beat)

    helper.widen_pipes()
    os.write(1, helper.YES)
    link.Connection(loop, 0, 1, link.answering(operations), sys.exit)
    beat()
    loop.run()


async def _nothing_runs(*_: object, **__: object) -> Reply:
    return {"commands_started": 0}, b""


async def _write_input(chunk: bytes, path: str, offset: int, executable: bool) -> Reply:
    with confine.explained(path):
        confine.write_part(path, offset, chunk, executable)
    return {}, b""
