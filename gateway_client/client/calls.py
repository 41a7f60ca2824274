"""What the client's groups of methods share."""

from collections.abc import Mapping
from typing import Any

from gateway_client.client.handles import EnvironmentRef
from gateway_client.client.session import ANSWER_SECONDS, ResponseT, Session
from gateway_client.contract.tools import Tool


class ToolCalls:
    _session: Session

    async def _call(
        self,
        tool: Tool[Any, ResponseT],
        environment: EnvironmentRef,
        fields: Mapping[str, object],
        wait: float = ANSWER_SECONDS,
        **scope: object,
    ) -> ResponseT:
        auth = {"user_id": environment.user_id, "thread_id": environment.thread_id, **scope}
        return await self._session.call_tool(
            tool, auth, {"environment_id": environment.environment_id, **fields}, wait
        )
