"""The daemon's end of the channel to one agent. Nothing that arrives on it is trusted.

The agent may only answer, once for each request, and send a stream's data within its credit.
Anything else breaks the channel at once, so no agent can make the daemon do work or hold data that
it did not ask for. Callers only queue frames, and one task writes them, so cancelling a caller
never cuts a frame.
"""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from functools import cache
from typing import Annotated, Any, Generic, get_args

import trio
from pydantic import Field, TypeAdapter, ValidationError

from gateway_client.contract import errors
from runtime.protocol import control, frames
from runtime.protocol.flow import CHUNK_BYTES, WINDOW_BYTES, Flow, Outbox
from runtime.protocol.frames import BadFrame, Decoder, Frame
from runtime.protocol.messages import Answer, AnswerT, Operation, Request
from runtime.protocol.ports import ConnectPort

# Further streams get the small window. That bounds the buffers, and no stream waits for another.
_FULL_WINDOWS, _SMALL_WINDOW_BYTES = 16, 2**16
# Connections to ports are counted apart, so that visitors cannot slow the owner's transfers.
_FULL_PORT_WINDOWS = 8
_RECEIVE_BYTES = 2**18
# Past this the channel is dropped, which forgets the requests whose callers have left.
_MAX_UNANSWERED = 10_000
_CLEANUP_SECONDS = 5
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
_AS_JSON = json.JSONEncoder(ensure_ascii=False).encode

# An agent has no say in authentication, capacity or billing.
_AGENT_MAY_RAISE = (
    errors.UserUnavailable,
    errors.ImageUnusable,
    errors.InvalidRequest,
    errors.ReadOnlyPath,
    errors.PermissionDenied,
    errors.FileNotFound,
    errors.FileExists,
    errors.CommandNotFound,
    errors.TerminalNotFound,
    errors.TooManyConnections,
    errors.PortUnreachable,
    errors.WatchLimitReached,
    errors.StdinUnavailable,
    errors.SessionBusy,
    errors.RunEnded,
    errors.InterpreterUnavailable,
    errors.EnvironmentNotRunning,
    errors.IdempotencyKeyReused,
    errors.SnapshotFailed,
    errors.SnapshotDamaged,
    errors.SandboxRestarted,
    errors.OutcomeUnknown,
    errors.FileTooLarge,
    errors.InputObjectCorrupt,
    errors.ProcessLimitReached,
    errors.InternalError,
    errors.NoSpace,
)


class ChannelClosed(Exception):
    """The request may or may not have reached the agent."""


class _Refusal(Answer):
    code: str
    error: Annotated[str, Field(max_length=20_000)]


class Exchange(Generic[AnswerT]):
    """A call in progress. Its methods raise the agent's refusal, or ChannelClosed."""

    def __init__(self, channel: "Channel", request: Request[AnswerT]) -> None:
        self._channel, self._request = channel, request
        self.changed = trio.lowlevel.ParkingLot()
        self.reply: Frame | None = None

    async def answer(self) -> AnswerT:
        """Wait for the agent's answer, and validate it."""
        await self._until(lambda: False)
        assert self.reply
        with contextlib.suppress(ValidationError):
            if self.reply.kind == frames.RESULT:
                adapter = _adapter(answer_type(self._request))
                answer: AnswerT = adapter.validate_json(self.reply.json, strict=True)
                if "data" in vars(answer):
                    vars(answer)["data"] = self.reply.data
                return answer
            refusal = _adapter(_Refusal).validate_json(self.reply.json)
            error_class = errors.ERRORS_BY_CODE.get(refusal.code)
            if error_class and issubclass(error_class, _AGENT_MAY_RAISE):
                raise error_class(refusal.error)
        self._channel.close(f"the agent gave a malformed answer to {self._request.op}")
        raise ChannelClosed

    async def _until(self, condition: Callable[[], object]) -> None:
        """It also returns once the agent has answered."""
        await trio.lowlevel.checkpoint_if_cancelled()
        while not self.reply:
            if condition():
                return
            if self._channel.closed.is_set():
                raise ChannelClosed
            await self.changed.park()


class Stream(Exchange[AnswerT]):
    """A stream in progress. One task may send while another receives."""

    flow: Flow

    async def send(self, data: bytes) -> None:
        """Return once there was credit for all of `data`, or the agent has answered."""
        rest = memoryview(data)
        while rest:
            await self._until(lambda: self.flow.credit)
            if self.reply:
                await self.answer()
                return
            rest = self.flow.send_some(rest)

    async def receive(self, max_bytes: int = WINDOW_BYTES) -> bytes:
        """Some of the agent's data, or nothing at its end."""
        await self._until(lambda: self.flow.inbox or self.flow.has_ended)
        taken = self.flow.take(max_bytes)
        if not self.reply:
            self.flow.acknowledge()
        elif not taken:
            await self.answer()
        return taken

    async def finish(self) -> AnswerT:
        """End this side's data, and wait for the answer."""
        self.flow.close()
        return await self.answer()

    async def call(self, data: bytes, max_bytes: int) -> AnswerT:
        """Send `data`, and return the answer with the stream's data put before its own."""
        await self.send(data)
        self.flow.close()
        received = bytearray()
        while self.flow.inbox or not self.reply:
            await self._until(lambda: self.flow.inbox)
            received += self.flow.take(WINDOW_BYTES)
            self.flow.acknowledge()
            if len(received) > frames.MAX_DATA_BYTES:
                self._channel.close(f"the agent gave too long an answer to {self._request.op}")
                raise ChannelClosed
            if len(received) > max_bytes:
                # The agent is not blamed, since it may be replaying a call that had higher limits.
                raise errors.InternalError(f"the answer to {self._request.op} is too long")
        self.reply.data = b"".join((received, self.reply.data))
        return await self.answer()


class Channel:
    """Calls and streams over one connection. Nothing moves unless a task is in `run`."""

    def __init__(self, transport: trio.abc.Stream) -> None:
        self._transport = transport
        self._writer = trio.lowlevel.ParkingLot()
        self._outbox = Outbox(self._writer.unpark)
        # One stays here when its caller gives up, because its answer is still owed.
        self._pending: dict[int, Exchange[Any]] = {}
        self._streams: set[int] = set()
        self._ports: set[int] = set()
        self._running = trio.CancelScope()
        self._ids = (number % 2**32 for number in itertools.count())
        self.version = 0
        self.capabilities: frozenset[str] = frozenset()
        self.closed = trio.Event()
        self.fault: str | None = None
        """What the agent did wrong, if that is why the channel closed."""

    async def run(self) -> None:
        """Send and deliver frames until the channel closes."""
        try:
            with self._running:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._write)
                    await self._read()
        finally:
            self.close()
            await trio.aclose_forcefully(self._transport)

    async def greet(self) -> None:
        """Exchange versions and capabilities. An agent of version 0 refuses, as an unknown call."""
        with contextlib.suppress(errors.InternalError):
            greeting = await self.call(control.Hello(version=control.VERSION))
            self.version = min(greeting.version, control.VERSION)
            self.capabilities = frozenset(greeting.capabilities)

    async def call(self, request: Operation[AnswerT]) -> AnswerT:
        """Return the answer, or raise the agent's refusal or ChannelClosed."""
        if request.is_streamed and request.op in self.capabilities:
            with self.open(request) as stream:
                return await stream.call(request.data, request.max_answer_bytes())
        exchange = Exchange(self, request)
        with self._started(next(self._ids), exchange, frames.REQUEST, request, request.data):
            return await exchange.answer()

    @contextlib.contextmanager
    def open(self, request: Request[AnswerT]) -> Iterator[Stream[AnswerT]]:
        """Open a stream, without a round trip. Leaving the block before its end cancels it."""
        is_port = isinstance(request, ConnectPort)
        alike = len(self._ports) if is_port else len(self._streams) - len(self._ports)
        has_room = alike < (_FULL_PORT_WINDOWS if is_port else _FULL_WINDOWS)
        window = WINDOW_BYTES if has_room else _SMALL_WINDOW_BYTES
        stream, request_id = Stream(self, request), next(self._ids)
        stream.flow = Flow(request_id, window, self._outbox)
        with self._started(request_id, stream, frames.OPEN, request, window.to_bytes(4)):
            self._streams.add(request_id)
            if is_port:
                self._ports.add(request_id)
            try:
                yield stream
            finally:
                self._streams.remove(request_id)
                self._ports.discard(request_id)
                stream.flow.inbox.clear()

    async def wait_for_cancelled(self, only: Exchange[Any] | None = None) -> None:
        """Once their callers have left, wait a while for the agent to end all calls, or one."""
        with trio.move_on_after(_CLEANUP_SECONDS):
            for call in [only] if only else list(self._pending.values()):
                while call in self._pending.values():
                    await call.changed.park()

    def close(self, fault: str | None = None) -> None:
        """Wake every caller with ChannelClosed. `fault` blames the agent."""
        self.fault = self.fault or fault
        self.closed.set()
        self._running.cancel()
        while self._pending:
            self._pending.popitem()[1].changed.unpark_all()

    @contextlib.contextmanager
    def _started(
        self, request_id: int, call: Exchange[Any], kind: int, request: Request[Any], data: bytes
    ) -> Iterator[None]:
        """Queue the first frame. On leaving, withdraw or cancel whatever is unanswered."""
        text = _AS_JSON({"op": request.op, **request.arguments()}).encode()
        if len(text) > frames.MAX_JSON_BYTES:
            raise errors.PayloadTooLarge("the request's paths and options are too long")
        first = Frame(kind, request_id, text, data)
        self._pending[request_id] = call
        self._outbox.put(first)
        if len(self._pending) > _MAX_UNANSWERED:
            self.close()
        try:
            yield
        finally:
            if first in self._outbox.withdraw(request_id):
                self._pending.pop(request_id, None)
            elif request_id in self._pending and self.version:
                self._outbox.put(Frame(frames.CANCEL, request_id))

    async def _read(self) -> None:
        decoder = Decoder()
        try:
            while received := await self._transport.receive_some(_RECEIVE_BYTES):
                decoder.feed(received)
                # A read can return after `close`, which forgot the requests that it answers.
                while not self.closed.is_set() and (frame := decoder.next_frame()):
                    self._deliver(frame)
        except BadFrame as error:
            self.close(f"the agent sent {error}")
        except trio.BrokenResourceError:
            pass
        self.close()

    async def _write(self) -> None:
        with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            while True:
                while data := self._outbox.take():
                    await self._transport.send_all(data)
                await self._writer.park()
        self.close()

    def _deliver(self, frame: Frame) -> None:
        exchange = self._pending.get(frame.request_id)
        if exchange and frame.kind in (frames.RESULT, frames.ERROR):
            if isinstance(exchange, Stream) and len(frame.data) > CHUNK_BYTES:
                raise BadFrame("a stream's data without credit")
            self._pending.pop(frame.request_id).reply = frame
        elif isinstance(exchange, Stream) and frame.kind >= frames.DATA:
            exchange.flow.on_frame(frame)
            if frame.request_id not in self._streams:
                exchange.flow.inbox.clear()
        else:
            raise BadFrame("a frame that answers no request")
        exchange.changed.unpark_all()


def answer_type(request: Request[AnswerT]) -> type[AnswerT]:
    """The `X` of its base `Operation[X]` or `StreamOperation[X]`."""
    bases = getattr(request, "__orig_bases__", ())
    found: type[AnswerT] = next(each for base in bases for each in get_args(base))
    return found
