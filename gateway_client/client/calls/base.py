"""What the client's groups of methods share."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from gateway_client.client.handles import EnvironmentRef, Run, WorkdirRef
from gateway_client.client.transport.session import ANSWER_SECONDS, ResponseT, Session
from gateway_client.client.transport.streams import Stream
from gateway_client.contract.tools import Tool

T = TypeVar("T")
U = TypeVar("U")
Target = EnvironmentRef | WorkdirRef

STREAM_FROM_BYTES = 2**20


class ToolCalls:
    _session: Session
    _stream_session: Session

    async def _call(
        self,
        tool: Tool[Any, ResponseT],
        target: Target,
        fields: Mapping[str, object],
        wait: float = ANSWER_SECONDS,
        **scope: object,
    ) -> ResponseT:
        auth, named = _naming(target)
        return await self._session.call_tool(tool, auth | scope, {**named, **fields}, wait)

    async def _stream(
        self,
        tool: Tool[Any, Any],
        target: Target,
        fields: Mapping[str, object],
        transfer: Callable[[Stream, U], T],
        local: U,
    ) -> T:
        auth, named = _naming(target)
        stream = Stream(self._stream_session, tool, auth, {**named, **fields})
        try:
            return await self._session.io.run_blocking(lambda: transfer(stream, local))
        finally:
            stream.abandoned.set()


def _naming(target: Target) -> tuple[dict[str, object], dict[str, object]]:
    """Its part of the `auth_context`, and of the request."""
    auth: dict[str, object] = {"user_id": target.user_id, "thread_id": target.thread_id}
    if isinstance(target, WorkdirRef):
        return auth, {"workdir_id": target.workdir_id}
    if isinstance(target, Run):
        auth["run_id"] = target.run_id
    return auth, {"environment_id": target.environment_id}
