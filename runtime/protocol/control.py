"""The operations on the agent itself: the greeting, its configuration, and the end of user code."""

from __future__ import annotations

from runtime.protocol import IS_BUNDLED
from runtime.protocol.messages import Answer, Operation

if not IS_BUNDLED:
    from typing import Annotated, Literal

    from pydantic import Field

    from gateway_client.contract.fields import Count

VERSION = 1


class Greeting(Answer):
    version: Annotated[int, Field(ge=1)]
    capabilities: Annotated[list[str], Field(max_length=1000)]
    """The names of the operations that the agent has."""


class Hello(Operation[Greeting], op="hello"):
    """The first call on a channel."""

    version: int


class Configured(Answer):
    commands_started: Annotated[int, Field(ge=0, lt=2**31)]
    background_count: Count = 0
    is_halted: bool = False
    is_pristine: bool = False
    """It had been neither used nor given to a user. Set only if the call had `inspect`."""
    working_dir: Annotated[str, Field(pattern="^/", max_length=20_000)] = "/workspace"
    has_image_files: bool = False
    """Its image has files in /workspace, which UnpackImageFiles copies there."""


class Configure(Operation[Configured], op="configure"):
    variables: dict[str, str]
    seconds_left: float | None
    disk_bytes: int
    floor_bytes: int
    processes: int | None
    cpus: float | None = None
    workdir: dict[str, int] | None = None
    """Its `quota_bytes`, and its `used_bytes` if those are known."""
    has_process_cgroup: bool = False
    """Its user is also that of other sandboxes, and a cgroup counts its processes apart."""
    commands_started: int = 0
    """The count so far, from which an agent that replaces a dead one continues."""
    is_pausing: bool = False
    """What was done for a pause stays in force. Any other Configure undoes it."""
    restart_is_known: bool = False
    """The caller has been told that the processes are gone, so no command needs to report it."""
    authority: str | None = None
    """A certificate that user code must trust, as PEM. `data` then holds the public authorities."""
    inspect: bool = False
    """A warm sandbox that was used takes none of this, and the daemon discards it."""


class Freshness(Answer):
    is_pristine: bool


class Inspect(Operation[Freshness], op="inspect"):
    """Whether the sandbox is fit to be given to its first user."""


class Measurement(Answer):
    cpu_seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    cpu_cores: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    memory_bytes: Count
    processes: Count
    disk_bytes: Count


class Measure(Operation[Measurement], op="measure"):
    """What the sandbox uses now."""


class Totals(Answer):
    cpu_seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    largest_process_bytes: Count
    disk_bytes: Count


class Halted(Answer):
    commands_started: Annotated[int, Field(ge=0, lt=2**31)] = 0
    totals: Totals | None = None


class Halt(Operation[Halted], op="halt"):
    """End all user code for good. The files stay readable."""

    ending: Literal["timeout", "stopped"]
