"""Keeps a channel open to one sandbox's agent, and decides when that agent has failed.

A dropped channel is reattached and the call sent again, which is safe because every operation
either changes nothing or carries a key. A drop is no failure of the agent. An agent that is dead,
silent or breaking the protocol is replaced by a new one over the same files, and callers get an
error that says so. If that fails, the sandbox is lost instead, and only its files are saved. A
backend that is out of reach is never taken for a dead agent.
"""

import contextlib
import copy
import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Generic, TypeVar

import structlog
import trio

from gateway_client.contract.errors import BackendUnavailable, ExecServiceError, SandboxRestarted
from runtime.backends.base import Backend, OutOfReach, SandboxGone, SandboxSpec, WorkspaceLost
from runtime.protocol.channel import Channel, ChannelClosed
from runtime.protocol.control import VERSION
from runtime.protocol.flow import WINDOW_BYTES
from runtime.protocol.messages import AnswerT, Operation, StreamOperation
from runtime.protocol.version0 import CompatibleChannel

T = TypeVar("T")

ANSWER_SECONDS = 60
_ATTACH_SECONDS = 30
_OUTAGE_PAUSE_SECONDS = 1
# A remote agent may miss this many answers, since busy user code can slow it and the way to it.
_CHANCES_IF_REMOTE = 8
_MAX_RESTARTS, _RECENT_SECONDS = 6, 60
_DIED = (
    "the sandbox died during this call, whose outcome is unknown;"
    " it was restarted with its files, and its processes were lost"
)

log = structlog.get_logger()


class DiedDuringCall(SandboxRestarted):
    """The call may have been carried out, in part or whole."""


class StreamBroken(BackendUnavailable):
    """The channel dropped under a stream that cannot be resumed. The agent is the same."""


class SandboxLost(BackendUnavailable):
    """No working agent can be had for now."""


class FilesLost(SandboxLost):
    """The sandbox's files are gone too, so there is nothing to wait for."""


class AgentConnection:
    def __init__(
        self,
        backend: Backend,
        spec: SandboxSpec,
        nursery: trio.Nursery,
        configure: Callable[[Channel], Awaitable[None]],
    ) -> None:
        """Channels run in `nursery`. Each is passed to `configure` before anyone else uses it."""
        self._backend, self._spec = backend, spec
        self._nursery = nursery
        self._configure = configure
        self._channel: Channel | None = None
        self._connecting = trio.Lock()
        self._outage: OutOfReach | None = None
        # When the last channel closed. Infinite while one is open, and None before the first.
        self._contact_ended: float | None = None
        self._drops: deque[float] = deque(maxlen=_MAX_RESTARTS)
        self._restarts: deque[float] = deque(maxlen=_MAX_RESTARTS)
        # The agent did not confirm the halt, and the backend has not killed the sandbox yet.
        self._owes_kill = False
        self._was_killed = self.is_halted = False
        self.restart_count = 0
        self.resource_ref: str | None = None
        self.loss: str | None = None
        """Why the agent is gone for good, once that is known."""
        self.restart_cause: str | None = None
        """Set it just before killing the sandbox, and callers are told it with the restart."""
        self._cause: str | None = None

    @property
    def open_channel(self) -> Channel | None:
        """For a question that is not worth a restart, or a wait for one."""
        return self._channel if self._channel and not self._channel.closed.is_set() else None

    @property
    def seconds_since_contact(self) -> float | None:
        """None if this daemon has never reached the agent."""
        if self._contact_ended is None:
            return None
        return max(trio.current_time() - self._contact_ended, 0)

    async def call(
        self, request: Operation[AnswerT], *, answer_within: float = ANSWER_SECONDS
    ) -> AnswerT:
        """Return the answer, or raise the refusal, DiedDuringCall, SandboxLost or OutOfReach."""
        try:
            return await self.retrying(lambda channel: channel.call(request), answer_within)
        except SandboxRestarted as error:
            # The new agent reports a restart between calls itself, but does not know the cause.
            if self._cause and not isinstance(error, DiedDuringCall):
                raise SandboxRestarted(f"{error.message}. The cause: {self._cause}") from None
            raise

    @contextlib.asynccontextmanager
    async def stream(
        self, request: StreamOperation[AnswerT], *, answer_within: float = ANSWER_SECONDS
    ) -> AsyncIterator["AgentStream[AnswerT]"]:
        """`answer_within` bounds each wait for the agent. Leaving early cancels the stream."""
        channel = await self.connect()
        with contextlib.ExitStack() as opened:
            yield AgentStream(self, channel, request, answer_within, opened)

    async def retrying(self, attempt: Callable[[Channel], Awaitable[T]], answer_within: float) -> T:
        """Run `attempt`, and again after each drop, for as long as the agent is the same one."""
        channel = await self.connect()
        restarts_before, give_up_at = self.restart_count, trio.current_time() + answer_within
        chances = _CHANCES_IF_REMOTE if self._backend.is_remote else 1
        while self.restart_count == restarts_before:
            with trio.move_on_after(answer_within) as waiting, contextlib.suppress(ChannelClosed):
                return await attempt(channel)
            if waiting.cancelled_caught:
                chances, give_up_at = chances - 1, trio.current_time() + answer_within
                fault = f"the agent did not answer in {answer_within:g} s"
                channel.close(None if chances else fault)
            is_overdue = trio.current_time() > give_up_at
            channel = await self._connect_by(waiting.deadline, restarts_before)
            if is_overdue and self.restart_count == restarts_before:
                raise OutOfReach("this call's outcome is not known yet: the channel keeps dropping")
        raise self.death()

    def death(self) -> DiedDuringCall:
        """The error for a call that the latest restart cut short."""
        return DiedDuringCall(f"{_DIED}: {self._cause}" if self._cause else _DIED)

    async def attach(self) -> None:
        """Connect to the agent that is there, or raise SandboxGone."""
        with trio.move_on_after(_ATTACH_SECONDS):
            while True:
                channel = CompatibleChannel(await self._backend.attach(self._spec.sandbox_id))
                self._nursery.start_soon(self._run, channel)
                try:
                    await channel.greet()
                    await self._configure(channel)
                    self._channel, self._contact_ended = channel, math.inf
                    return
                except (ChannelClosed, ExecServiceError):
                    if channel.fault:
                        raise SandboxGone(channel.fault) from None
                    if self._backend.is_remote:
                        raise OutOfReach("the stream to the sandbox broke as it opened") from None
                finally:
                    if self._channel is not channel:
                        channel.close()
                await trio.sleep(0.05)
        raise SandboxGone(f"the agent did not answer within {_ATTACH_SECONDS} s")

    async def connect(self) -> Channel:
        """The open channel, after reattaching or restarting the agent if need be."""
        if self._channel is None or self._channel.closed.is_set():
            earlier_outage = self._outage
            async with self._connecting:
                # Those who waited behind a failed attempt do not each make their own.
                if self._outage and self._outage is not earlier_outage:
                    raise OutOfReach(self._outage.message)
                try:
                    while self._channel is None or self._channel.closed.is_set():
                        await self._reconnect()
                except OutOfReach as error:
                    self._outage = error
                    raise
                self._outage = None
        return self._channel

    async def keep_connected(self) -> None:
        """Reconnect as soon as the channel drops. Ends only by raising SandboxLost."""
        while True:
            try:
                await (await self.connect()).closed.wait()
            except OutOfReach:
                await trio.sleep(_OUTAGE_PAUSE_SECONDS)

    async def halt(self, request_halt: Callable[[Channel], Awaitable[object]]) -> None:
        """End all user code, through `request_halt` if the agent obeys and by a kill if not."""
        self.is_halted = True
        if channel := self._channel:
            with trio.move_on_after(10), contextlib.suppress(ChannelClosed, ExecServiceError):
                await request_halt(channel)
                return
            channel.close("the agent did not stop user code")
        self._owes_kill = True
        with contextlib.suppress(OutOfReach):
            await self.confirm_halt()

    async def confirm_halt(self) -> None:
        """After `halt`: raise OutOfReach if user code may still be running."""
        async with self._connecting:
            await self._kill_if_owed()

    async def kill(self, cause: str) -> None:
        """End every process without the agent's help. The next call gets a new agent."""
        self._was_killed = True
        if self._channel:
            self._channel.close(cause)
        await self._backend.kill(self._spec.sandbox_id)

    def prepare_to_collect(self) -> None:
        """Before the last collection: forget recent restarts, so a lost sandbox is tried again.

        A halted agent of an earlier protocol version is replaced, since it would collect less.
        """
        self._restarts.clear()
        if self.is_halted and self._channel and self._channel.version < VERSION:
            self._channel.close("the agent is from an earlier release")

    async def _run(self, channel: Channel) -> None:
        try:
            await channel.run()
        finally:
            if self._channel in (channel, None) and self._contact_ended == math.inf:
                self._contact_ended = trio.current_time()

    async def _connect_by(self, deadline: float, restarts_before: int) -> Channel:
        """For a call that the agent may be working on, whose answer is worth waiting for."""
        while True:
            try:
                return await self.connect()
            except OutOfReach as error:
                if self.restart_count != restarts_before and not self.is_halted:
                    raise self.death() from None
                if trio.current_time() >= deadline:
                    raise OutOfReach(f"this call's outcome is not known yet: {error}") from None
            await trio.sleep(_OUTAGE_PAUSE_SECONDS)

    async def _reconnect(self) -> None:
        await self._kill_if_owed()
        if _recent(self._restarts) == _MAX_RESTARTS:
            await self._backend.kill(self._spec.sandbox_id)
            raise SandboxLost("the sandbox's agent keeps failing")
        if self.loss and not self.is_halted:
            raise SandboxLost(f"the sandbox was lost: {self.loss}")
        if fault := await self._reattach():
            await self._restart(fault)

    async def _reattach(self) -> str | None:
        """Return what is wrong with the agent, if anything is. Drops only slow this down."""
        dropped, self._channel = self._channel, None
        if dropped and dropped.fault:
            return dropped.fault
        await trio.sleep(0.1 * _recent(self._drops))
        try:
            await self.attach()
        except SandboxGone as error:
            return str(error)
        self._drops.append(trio.current_time())
        return None

    async def _restart(self, fault: str) -> None:
        write = log.info if self._was_killed else log.warning
        write("restarting the sandbox", operation="restart_sandbox", error=fault)
        # A local fault quotes the sandbox's log, which is for the operator.
        self._cause = self.restart_cause or (fault if self._backend.is_remote else None)
        self.restart_cause = None
        self.restart_count += 1
        self._restarts.append(trio.current_time())
        try:
            self.resource_ref = await self._backend.reopen(self._spec, self.is_halted)
            await self.attach()
            self._was_killed = False
        except WorkspaceLost as error:
            self._note_loss(fault)
            raise FilesLost(f"the sandbox and its files are gone: {error}") from None
        except OutOfReach:
            raise
        except (SandboxGone, BackendUnavailable) as error:
            await self._backend.kill(self._spec.sandbox_id)
            self._note_loss(fault)
            raise SandboxLost(f"the sandbox could not be restarted: {error}") from None

    def _note_loss(self, fault: str) -> None:
        if self._backend.is_remote:
            self.loss = self.loss or fault

    async def _kill_if_owed(self) -> None:
        if self._owes_kill:
            await self._backend.kill(self._spec.sandbox_id)
            self._owes_kill = False


class AgentStream(Generic[AnswerT]):
    """A stream that outlasts a drop if it goes one way and its operation has an `offset`.

    It is then opened again where it was. Any other raises StreamBroken. Its methods also raise
    what `AgentConnection.call` does.
    """

    def __init__(
        self,
        connection: AgentConnection,
        channel: Channel,
        request: StreamOperation[AnswerT],
        answer_within: float,
        opened: contextlib.ExitStack,
    ) -> None:
        self._connection, self._restarts = connection, connection.restart_count
        self._answer_within, self._opened = answer_within, opened
        # The request moves on past the bytes that are sure to have arrived.
        self._request = copy.copy(request)
        self._unconfirmed = bytearray()
        self._open(channel)

    async def send(self, data: bytes) -> None:
        """Return once there was credit for all of `data`."""
        await self._step(lambda: self._stream.send(data))
        self._unconfirmed += data
        # What lies a whole window back has been acknowledged.
        self._add_to("offset", max(len(self._unconfirmed) - WINDOW_BYTES, 0))
        del self._unconfirmed[:-WINDOW_BYTES]

    async def receive(self) -> bytes:
        """Some of the agent's data, or nothing at its end."""
        return await self._step(lambda: self._receive(WINDOW_BYTES))

    async def read(self, size: int) -> bytes:
        """`size` bytes, or fewer at the end. One timeout covers them all, so a trickle fails."""
        received = bytearray()

        async def fill() -> bytes:
            while len(received) < size and (part := await self._receive(size - len(received))):
                received.extend(part)
            return bytes(received)

        return await self._step(fill)

    async def finish(self) -> AnswerT:
        """End this side's data, and wait for the answer."""
        return await self._step(lambda: self._stream.finish())

    async def cancel(self) -> None:
        """Cancel it as leaving its block does, but also wait for the agent to clean up."""
        self._opened.close()
        await self._channel.wait_for_cancelled(self._stream)

    async def _receive(self, max_bytes: int) -> bytes:
        data = await self._stream.receive(max_bytes)
        self._add_to("offset", len(data))
        self._add_to("size", -len(data))
        return data

    async def _step(self, step: Callable[[], Awaitable[T]]) -> T:
        async def attempt(channel: Channel) -> T:
            if self._connection.restart_count != self._restarts:
                raise self._connection.death()
            if channel is not self._channel:
                if "offset" not in vars(self._request):
                    raise StreamBroken("the channel to the sandbox dropped")
                self._open(channel)
                if self._unconfirmed:
                    await self._stream.send(bytes(self._unconfirmed))
            return await step()

        return await self._connection.retrying(attempt, self._answer_within)

    def _open(self, channel: Channel) -> None:
        self._opened.close()
        self._channel = channel
        self._stream = self._opened.enter_context(channel.open(self._request))

    def _add_to(self, field: str, amount: int) -> None:
        if field in vars(self._request):
            vars(self._request)[field] += amount


def _recent(times: deque[float]) -> int:
    return sum(each > trio.current_time() - _RECENT_SECONDS for each in times)
