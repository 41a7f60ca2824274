"""One sandbox as the control plane sees it: an agent that can be asked things.

A dropped channel is reattached and the question asked again, which is safe because every
operation either changes nothing or carries a key. An agent that is dead, silent or talking
nonsense is replaced by a new one over the same files, and callers are told.
"""

import json
import math
from collections import deque
from collections.abc import Mapping
from typing import Literal

import structlog
import trio
from pydantic import ValidationError

from gateway_client.contract import errors
from gateway_client.contract.errors import BackendUnavailable, SandboxRestarted
from runtime import operations
from runtime.agent import frames
from runtime.backend import Backend, SandboxGone, SandboxSpec, WorkspaceLost
from runtime.channel import Channel, ChannelClosed
from runtime.operations import AnswerT, Operation

ANSWER_SECONDS = 60
_ATTACH_SECONDS = 30
_MAX_RECONNECTS, _RECONNECT_WINDOW_SECONDS = 6, 60

# An agent has no say in authentication, capacity or billing.
_AGENT_MAY_RAISE = (
    errors.InvalidRequest,
    errors.ReadOnlyPath,
    errors.PermissionDenied,
    errors.FileNotFound,
    errors.FileExists,
    errors.EnvironmentNotRunning,
    errors.IdempotencyKeyReused,
    errors.SandboxRestarted,
    errors.OutcomeUnknown,
    errors.FileTooLarge,
    errors.ProcessLimitReached,
    errors.InternalError,
    errors.NoSpace,
)

log = structlog.get_logger()


class DiedDuringCall(SandboxRestarted):
    pass


class SandboxLost(BackendUnavailable):
    """No working agent can be had for now."""


class FilesLost(SandboxLost):
    """The sandbox's files are gone too, so there is nothing to wait for."""


class Sandbox:
    def __init__(
        self,
        backend: Backend,
        spec: SandboxSpec,
        variables: Mapping[str, str],
        nursery: trio.Nursery,
    ) -> None:
        """Cancelling `nursery` detaches. The sandbox lives until the backend removes it."""
        self.backend = backend
        self.spec = spec
        self.variables = dict(variables)
        self._nursery = nursery
        self._is_halted = False
        self._contact_ended: float | None = None
        self._channel: Channel | None = None
        self._connecting = trio.Lock()
        self._reconnects: deque[float] = deque(maxlen=_MAX_RECONNECTS)
        self.deadline = math.inf
        """The agent is told too, so that user code stops on time even if the daemon is down."""
        self.resource_ref: str | None = None
        self.restart_count = 0
        self.commands_started = 0
        """As the agent said when last attached."""

    @property
    def seconds_since_contact(self) -> float | None:
        """None if this daemon has never reached the agent."""
        if self._contact_ended is None:
            return None
        return max(trio.current_time() - self._contact_ended, 0)

    async def start(self) -> None:
        self.resource_ref = await self.backend.start(self.spec)
        try:
            await self.attach()
        except SandboxGone as error:
            raise BackendUnavailable(f"the sandbox did not start: {error}") from None

    async def attach(self) -> None:
        """Connect to the agent that is there, or raise SandboxGone."""
        channel = None
        with trio.move_on_after(_ATTACH_SECONDS):
            while True:
                channel = Channel(await self.backend.attach(self.spec.sandbox_id))
                self._nursery.start_soon(self._listen, channel)
                try:
                    await self._configure(channel)
                except (ChannelClosed, errors.ExecServiceError):
                    channel.close()
                    if channel.fault:
                        raise SandboxGone(channel.fault) from None
                    await trio.sleep(0.05)
                else:
                    self._channel, self._contact_ended = channel, math.inf
                    return
        if channel:
            channel.close()
        raise SandboxGone(f"the agent did not answer within {_ATTACH_SECONDS} s")

    async def reconfigure(self) -> None:
        await self.ask(operations.CONFIGURE, self._configuration())

    async def keep_connected(self) -> None:
        """Mend the channel as soon as it breaks. Ends only by raising SandboxLost."""
        while True:
            await (await self.connect()).closed.wait()

    async def halt(self, ending: Literal["timeout", "stopped"]) -> None:
        """End all user code, through the agent if it obeys and without it if not."""
        if self._is_halted:
            return
        # Any later agent then starts halted.
        self._is_halted, self.deadline = True, trio.current_time()
        if channel := self._channel:
            with trio.move_on_after(10):
                try:
                    await _exchange(channel, operations.HALT, {"ending": ending})
                    return
                except (ChannelClosed, errors.ExecServiceError):
                    pass
            channel.close("the agent did not stop user code")
        async with self._connecting:
            await self.backend.kill(self.spec.sandbox_id)

    def forgive(self) -> None:
        """Allow new attempts after SandboxLost."""
        self._reconnects.clear()

    async def ask(
        self,
        operation: Operation[AnswerT],
        arguments: Mapping[str, object],
        data: bytes = b"",
        *,
        patience: float = ANSWER_SECONDS,
    ) -> tuple[AnswerT, bytes]:
        channel = await self.connect()
        restarts_before = self.restart_count
        while self.restart_count == restarts_before:
            with trio.move_on_after(patience) as waiting:
                try:
                    return await _exchange(channel, operation, arguments, data)
                except ChannelClosed:
                    pass
            if waiting.cancelled_caught:
                channel.close(f"the agent did not answer within {patience:g} s")
            channel = await self.connect()
        raise DiedDuringCall(
            "the sandbox died during this call, whose outcome is unknown;"
            " it was restarted with its files, and its processes were lost"
        )

    async def connect(self) -> Channel:
        """The open channel, after mending it if need be."""
        if self._channel is None or self._channel.closed.is_set():
            async with self._connecting:
                while self._channel is None or self._channel.closed.is_set():
                    await self._reconnect()
        return self._channel

    async def _listen(self, channel: Channel) -> None:
        try:
            await channel.run()
        finally:
            if self._channel in (channel, None) and self._contact_ended == math.inf:
                self._contact_ended = trio.current_time()

    async def _reconnect(self) -> None:
        now = trio.current_time()
        recent = [each for each in self._reconnects if now - each < _RECONNECT_WINDOW_SECONDS]
        if len(recent) == _MAX_RECONNECTS:
            await self.backend.kill(self.spec.sandbox_id)
            raise SandboxLost("the sandbox's agent keeps failing")
        self._reconnects.append(now)
        fault = self._channel.fault if self._channel else None
        self._channel = None
        if fault is None:
            try:
                await self.attach()
                return
            except SandboxGone as error:
                fault = str(error)
        log.warning("restarting the sandbox", operation="restart_sandbox", error=fault)
        self.restart_count += 1
        try:
            self.resource_ref = await self.backend.reopen(self.spec)
            await self.attach()
        except WorkspaceLost:
            raise FilesLost("the sandbox and its files are gone") from None
        except (SandboxGone, BackendUnavailable) as error:
            await self.backend.kill(self.spec.sandbox_id)
            raise SandboxLost(f"the sandbox could not be restarted: {error}") from None

    async def _configure(self, channel: Channel) -> None:
        answer, _ = await _exchange(channel, operations.CONFIGURE, self._configuration())
        self.commands_started = answer.commands_started

    def _configuration(self) -> dict[str, object]:
        seconds_left = self.deadline - trio.current_time()
        return {
            "variables": self.variables,
            "seconds_left": seconds_left if math.isfinite(seconds_left) else None,
            "disk_bytes": self.spec.resources.disk_bytes,
            "floor_bytes": self.backend.floor_bytes,
            "processes": self.spec.resources.processes,
        }


async def _exchange(
    channel: Channel,
    operation: Operation[AnswerT],
    arguments: Mapping[str, object],
    data: bytes = b"",
) -> tuple[AnswerT, bytes]:
    question = json.dumps({"op": operation.name, **arguments}, ensure_ascii=False).encode()
    if len(question) > frames.MAX_JSON_BYTES:
        raise errors.PayloadTooLarge("the request's paths and options are too long")
    reply = await channel.request(question, data)
    try:
        if reply.kind == frames.RESULT:
            return operation.answer.model_validate_json(reply.json, strict=True), reply.data
        refusal = operations.Refusal.model_validate_json(reply.json)
    except ValidationError:
        pass
    else:
        error_class = errors.ERRORS_BY_CODE.get(refusal.code)
        if error_class and issubclass(error_class, _AGENT_MAY_RAISE):
            raise error_class(refusal.error)
    channel.close(f"the agent gave a malformed answer to {operation.name}")
    raise ChannelClosed
