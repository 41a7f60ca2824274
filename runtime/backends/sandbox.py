"""One sandbox as the control plane sees it: its settings, its egress proxy and its agent."""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Literal

import trio

from gateway_client.contract.errors import BackendUnavailable, UserUnavailable
from gateway_client.contract.paths import WORKSPACE
from runtime.backends.base import Backend, SandboxGone, SandboxSpec, WatchesDisk
from runtime.backends.bundle import AGENT_VARIABLES
from runtime.backends.connection import AgentConnection
from runtime.egress.authority import public_roots
from runtime.egress.policy import Egress
from runtime.egress.secrets import EgressWithSecrets
from runtime.protocol import control
from runtime.protocol.channel import Channel
from runtime.protocol.commands import WatchActivity


class Sandbox:
    def __init__(
        self,
        backend: Backend,
        spec: SandboxSpec,
        variables: Mapping[str, str],
        nursery: trio.Nursery,
        on_refusal: Callable[[str], None] = lambda _: None,
    ) -> None:
        """Cancelling `nursery` detaches. The sandbox lives until the backend removes it.

        `on_refusal` is told why the egress proxy did not make a connection.
        """
        self.backend = backend
        self.spec = spec
        self.variables = dict(variables)
        self.egress = Egress()
        self.owner: str | None = None
        """The user whose share of the host's disk it takes. A warm sandbox has none."""
        self.agent = AgentConnection(backend, spec, nursery, self._configure)
        self.deadline = math.inf
        """The agent has it too, so that user code stops on time even if the daemon is down."""
        self.commands_started = self.background_count = 0
        """As the agent last reported. Set the first to the stored count before attaching."""
        self.working_dir, self.has_image_files = WORKSPACE, False
        """What the agent says of the image, once it is attached."""
        self.is_pausing = False
        """While it is set, no change of settings lets stopped processes continue."""
        nursery.start_soon(backend.serve_egress, spec.sandbox_id, lambda: self.egress, on_refusal)
        if isinstance(backend, WatchesDisk):
            nursery.start_soon(backend.watch_disk, spec, self._current_owner, self._stop_for)

    async def start(self, base_id: str | None = None, room_bytes: int = 0) -> None:
        """Start the sandbox and attach to its agent, or raise BackendUnavailable.

        It is empty unless it has a base. The arguments are as in SandboxSpec.
        """
        self.spec = replace(self.spec, base_id=base_id, room_bytes=room_bytes)
        self.agent.resource_ref = await self.backend.start(self.spec)
        try:
            await self.agent.attach()
        except SandboxGone as error:
            raise BackendUnavailable(f"the sandbox did not start: {error}") from None

    async def reconfigure(self, *, restart_is_known: bool = False) -> bool:
        """Send the settings again. Return whether user code may still run."""
        request = self._configuration()
        if restart_is_known:
            request.restart_is_known = True
        return not (await self.agent.call(request)).is_halted

    async def reconfigure_if_pristine(self, answer_within: float) -> bool:
        """Send the settings to a warm sandbox. Return False if it had been used."""
        request = self._configuration()
        request.inspect = True
        return (await self.agent.call(request, answer_within=answer_within)).is_pristine

    def checked_user(self, user: str | None) -> str | None:
        """Return a request's `user` for the agent, or raise UserUnavailable."""
        if user not in (None, AGENT_VARIABLES["USER"]) and not self.spec.is_root:
            raise UserUnavailable(
                "user: this is not a root image, so its only user is sandbox;"
                " the operator can register one with `exec-service image add --root`"
            )
        return user

    def move_deadline(self, deadline: float) -> None:
        """The agent gets it with the next `reconfigure` or attachment."""
        if not self.agent.is_halted:
            self.deadline = deadline

    async def halt(self, ending: Literal["timeout", "stopped"]) -> control.Halted | None:
        """End all user code. The files stay readable. Return the agent's answer, if it gave one."""
        halted: control.Halted | None = None

        async def request_halt(channel: Channel) -> None:
            nonlocal halted
            halted = await channel.call(control.Halt(ending=ending))
            self.note_commands_started(halted.commands_started)

        if not self.agent.is_halted:
            # Any later agent then starts halted.
            self.deadline = trio.current_time()
            await self.agent.halt(request_halt)
        return halted

    def note_commands_started(self, count: int) -> None:
        """Take the agent's count. Reports can arrive out of order, and the count never falls."""
        self.commands_started = max(self.commands_started, count)

    def count_command_if_version_0(self, channel: Channel) -> None:
        """Such an agent reports its count only when it is attached, so the daemon counts on."""
        if WatchActivity.op not in channel.capabilities:
            self.commands_started += 1

    def _current_owner(self) -> str | None:
        return self.owner

    async def _stop_for(self, cause: str) -> None:
        """The connection then restarts the agent over the same files."""
        self.agent.restart_cause = cause
        with contextlib.suppress(BackendUnavailable):
            await self.backend.kill(self.spec.sandbox_id)

    async def _configure(self, channel: Channel) -> None:
        answer = await channel.call(self._configuration())
        self.note_commands_started(answer.commands_started)
        self.working_dir, self.has_image_files = answer.working_dir, answer.has_image_files
        # Only the activity watch lowers this, because that restarts the idle timeout.
        self.background_count = max(self.background_count, answer.background_count)

    def _configuration(self) -> control.Configure:
        seconds_left = self.deadline - trio.current_time()
        request = control.Configure(
            variables=self.variables,
            seconds_left=seconds_left if math.isfinite(seconds_left) else None,
            disk_bytes=self.spec.resources.disk_bytes,
            floor_bytes=self.backend.floor_bytes,
            processes=self.spec.resources.processes,
            cpus=self.spec.resources.cpus,
            commands_started=self.commands_started,
        )
        if self.is_pausing:
            request.is_pausing = True
        if isinstance(self.egress, EgressWithSecrets):
            request.authority, request.data = self.egress.authority.certificate, public_roots()
        if workdir := self.spec.workdir:
            known = {} if workdir.used_bytes is None else {"used_bytes": workdir.used_bytes}
            request.workdir = {"quota_bytes": workdir.quota_bytes, **known}
        if workdir or self.spec.base_id:
            request.has_process_cgroup = self.backend.has_process_cgroup
        return request
