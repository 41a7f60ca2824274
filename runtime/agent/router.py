"""Turns a request's frame into a typed request, and its handler's answer into a frame."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from functools import cache

from gateway_client.contract import errors
from runtime.agent import confine
from runtime.agent.loop import Cancelled
from runtime.agent.records import Reply, RunOnce
from runtime.protocol import IS_BUNDLED, control, frames
from runtime.protocol.flow import CHUNK_BYTES, Stream
from runtime.protocol.frames import Frame
from runtime.protocol.messages import Operation, Request, Route, StreamOperation

if not IS_BUNDLED:
    from typing import Any

_AS_JSON = json.JSONEncoder(default=vars).encode


class Router:
    def __init__(self, routes: list[Route], run_once: RunOnce | None = None) -> None:
        self._handlers = dict([control.Hello.handled_by(self._greet), *routes])
        self._operations = {each.op: each for each in self._handlers}
        self._run_once = run_once

    def parse(self, frame: Frame) -> Request[object]:
        arguments = json.loads(frame.json)
        arguments["data"] = frame.data
        return self._operations.get(arguments.pop("op"), Operation)(**arguments)

    async def answer(
        self, request_id: int, request: Request[object], stream: Stream | None
    ) -> Frame:
        """Run the handler. An error that is no refusal ends the agent, whose state is in doubt."""

        async def work() -> Reply:
            handler = self._handlers.get(type(request), _unknown_operation)
            with confine.explained("the sandbox"):
                is_stream = isinstance(request, StreamOperation)
                answer = await (handler(request, stream) if is_stream else handler(request))
            fields = dict(vars(answer))
            return fields, fields.pop("data", b"")

        once, run_once = vars(request).get("once"), self._run_once
        try:
            if stream and isinstance(request, Operation) and request.is_streamed:
                request.data = await stream.receive_all()
            result, data = await (run_once(once[0], once[1], work) if once and run_once else work())
            # The last chunk travels in the RESULT, so a short answer is still one frame.
            if stream and data:
                await stream.send(memoryview(data)[:-CHUNK_BYTES])
                data = data[-CHUNK_BYTES:]
        except errors.ExecServiceError as error:
            refusal = {"code": error.code, "error": error.message}
            return Frame(frames.ERROR, request_id, _AS_JSON(refusal).encode())
        except Cancelled:
            return Frame(frames.ERROR, request_id)
        return Frame(frames.RESULT, request_id, _AS_JSON(result).encode(), data)

    async def _greet(self, _: control.Hello) -> control.Greeting:
        return control.Greeting(version=control.VERSION, capabilities=list(self._operations))


def loaded_on_use(
    operations: Iterable[type[Request[Any]]], load: Callable[[], list[Route]]
) -> list[Route]:
    """Routes whose handlers `load` makes at the first call, so that the agent starts sooner."""
    handlers = cache(lambda: dict(load()))

    def handle(request: Request[object], *stream: Stream) -> object:
        return handlers()[type(request)](request, *stream)

    return [(each, handle) for each in operations]


async def _unknown_operation(*_: object) -> object:
    raise errors.InternalError("this environment began under an older version, which lacks this")
