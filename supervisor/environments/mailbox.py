"""The messages that an environment's task acts on, and the mailbox in which they wait.

A phase receives only the types that it handles, and leaves the others for a later phase. A message
stays in the mailbox until it is answered, so a task that fails leaves no sender waiting.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

import trio

from gateway_client.contract.environments import ExtendEnvironmentRequest
from gateway_client.contract.errors import ExecServiceError
from gateway_client.contract.snapshots import PauseEnvironmentRequest, ResumeEnvironmentRequest
from runtime.concurrency.future import Future
from supervisor.environments.fork_barrier import ForkBarrier
from supervisor.model.rows import EnvironmentRow, StopOptions
from supervisor.store.database import Transaction


@dataclass(eq=False)
class Message:
    """A sender that needs the outcome waits on `reply`."""

    reply: Future[None] = field(default_factory=Future, init=False)


@dataclass(eq=False)
class Start(Message):
    """The row was just admitted. Without this, the start was interrupted, and is not resumed."""

    fork: ForkBarrier | None = None
    """The fork of which it is a child."""


class Claimed(Message):
    """A user has just claimed this warm sandbox. Without this, its binding is not resumed."""


@dataclass(eq=False)
class Stop(Message):
    """Stop user code and store the outputs. It is answered when that has succeeded or failed."""

    options: StopOptions


@dataclass(eq=False)
class Extend(Message):
    """Move the deadline."""

    request: ExtendEnvironmentRequest


@dataclass(eq=False)
class Pause(Message):
    """Stop user code and the bill. It is answered once the environment is PAUSED."""

    request: PauseEnvironmentRequest


Change = Callable[[Transaction, tuple[str, ...]], EnvironmentRow]
"""Changes a row that has just been given room, and these GPUs."""


@dataclass(eq=False)
class Resume(Message):
    """Run again. It is answered once the environment is RUNNING or RESUMING."""

    request: ResumeEnvironmentRequest
    admit: Callable[[Change], Awaitable[EnvironmentRow]]
    """Finds room and makes the change, in one transaction."""


@dataclass(eq=False)
class RollBack(Message):
    """Take this snapshot's files. It is answered once the environment is RESUMING."""

    snapshot_id: str


class FreeSandbox(Message):
    """The host needs what a paused environment's sandbox holds."""


class Idle(Message):
    """Stop, because no call has come for too long."""


class Preempted(Idle):
    """Stop, because it is idle and its owner's new work needs the room."""


class AgentLost(Message):
    """No working agent can be had any more."""


@dataclass(eq=False)
class Evicted(Message):
    """The runtime is about to delete the sandbox. Stop, and store whatever can be stored."""

    cause: str


class SkillsChanged(Message):
    """The user's grants may differ from what is in /skills."""


class RetryUpload(Message):
    """Try now to store the outputs that an earlier attempt could not."""


M = TypeVar("M", bound=Message)


class Mailbox:
    """Messages in the order of their arrival."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._waiters = trio.lowlevel.ParkingLot()
        self.on_post: Callable[[], object] = lambda: None
        """It starts the task of an environment that has none."""

    def post(self, message: Message) -> Future[None]:
        """Add a message, and return its reply. This never waits."""
        self._messages.append(message)
        self.on_post()
        self.wake()
        return message.reply

    def pending(self, *types: type[M]) -> list[M]:
        """The messages of these types that have not been answered."""
        return [each for each in self._messages if isinstance(each, types)]

    async def receive(self, *types: type[M]) -> M:
        """Wait for a message of one of these types, and return the oldest."""
        await self.until(lambda: self.pending(*types))
        return self.pending(*types)[0]

    def answer(self, *messages: Message, error: ExecServiceError | None = None) -> None:
        """Remove these messages, and let their senders go on."""
        self._messages = [each for each in self._messages if each not in messages]
        for message in messages:
            message.reply.settle(error)
        self.wake()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for `condition`, which is checked after each `post`, `answer` and `wake`."""
        while not condition():
            await self._waiters.park()

    def wake(self) -> None:
        """Have every `until` check its condition again."""
        self._waiters.unpark_all()
