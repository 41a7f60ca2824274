"""A running environment's deadline, which the row, a cancel scope and the agent all know."""

import contextlib
from functools import partial

import trio

from gateway_client.contract.environments import (
    ExtendEnvironmentRequest,
    ExtendEnvironmentResponse,
)
from gateway_client.contract.errors import EnvironmentNotRunning, ExecServiceError
from gateway_client.contract.signing import canonical_json
from gateway_client.contract.tools import EXTEND_ENVIRONMENT
from runtime.backends.sandbox import Sandbox
from supervisor.environments.environment import Environment
from supervisor.environments.mailbox import Extend
from supervisor.environments.services import Services
from supervisor.environments.sizes import require_at_most
from supervisor.environments.task.phase import Phase
from supervisor.environments.tools.calls import outcome_of
from supervisor.model.calls import Call, Handlers
from supervisor.model.rows import EnvironmentRow
from supervisor.store import environments, tokens
from supervisor.store.database import Transaction


class Deadline(Phase):
    """`scope` is cancelled when the environment reaches its `max_runtime_seconds`."""

    handlers = Handlers["Deadline"]()

    def __init__(self, services: Services, environment: Environment, sandbox: Sandbox) -> None:
        super().__init__(services, environment)
        self._sandbox = sandbox
        self.scope = trio.CancelScope(deadline=sandbox.deadline)

    @handlers.add(EXTEND_ENVIRONMENT)
    async def extend_environment(
        self, _: Call, request: ExtendEnvironmentRequest
    ) -> ExtendEnvironmentResponse:
        """The tool's handler. It asks the task to move the deadline, and waits."""
        size = len(canonical_json(request.budget_snapshot))
        require_at_most("budget_snapshot", size, self._services.limits.max_command_bytes)
        await self._mailbox.post(Extend(request)).wait()
        row, tools = self._row, self._environment.tools
        assert tools
        assert row.max_runtime_seconds
        await tools.file_sync.set_keep_when_idle(request.keep_when_idle)
        return ExtendEnvironmentResponse(
            max_runtime_seconds=row.max_runtime_seconds,
            runtime_seconds=row.runtime_seconds(self._services.clock()),
            deadline=row.deadline,
        )

    async def receive_extensions(self) -> None:
        """Carry out each Extend in turn, until cancelled."""
        while True:
            message = await self._mailbox.receive(Extend)
            error = await outcome_of(partial(self._move, message.request))
            self._mailbox.answer(message, error=error)

    async def _move(self, request: ExtendEnvironmentRequest) -> None:
        """A later deadline is set before the row is stored, and an earlier one after.

        So wherever this fails, nobody is billed for time that they did not get.
        """
        services, row = self._services, self._row
        assert row.max_runtime_seconds
        limit = services.limits.max_runtime_seconds
        seconds = row.granted_runtime(request.max_runtime_seconds, limit, services.clock())
        # The deadline that matches the stored row. It is the one in force when this ends.
        stored = self.scope.deadline
        wanted = stored + seconds - row.max_runtime_seconds

        def store(transaction: Transaction) -> EnvironmentRow:
            tokens.require_minutes(transaction, row, seconds, services.clock())
            budget = request.budget_snapshot
            return environments.set_runtime(transaction, row.environment_id, seconds, budget)

        try:
            if self.scope.cancel_called or (wanted > stored and not await self._set(wanted)):
                raise EnvironmentNotRunning("the environment has reached its deadline")
            row = await services.database.write(store)
            self._environment.update(row)
            stored = wanted
        finally:
            if self.scope.deadline != stored:
                # An agent that is out of reach gets the deadline when it is attached again.
                # Past the deadline, the stop would refuse a request that has been carried out.
                with contextlib.suppress(ExecServiceError), trio.move_on_at(stored):
                    await self._set(stored)

    async def _set(self, deadline: float) -> bool:
        """Return whether user code may still run."""
        self.scope.deadline = deadline
        self._sandbox.move_deadline(deadline)
        return await self._sandbox.reconfigure()
