"""The phases of a warm sandbox, which is empty and waits for its first and only user.

Admission and pool upkeep also change its row, so each write here may find it claimed or retired.
"""

from gateway_client.contract.environments import State
from gateway_client.contract.errors import BackendUnavailable, ExecServiceError
from runtime.backends.base import SandboxGone
from runtime.backends.sandbox import Sandbox
from runtime.concurrency.nurseries import cancel_when
from runtime.protocol import control
from runtime.protocol.commands import WarmUp
from supervisor.environments.environment import Environment
from supervisor.environments.mailbox import Start
from supervisor.environments.services import Services
from supervisor.model import states
from supervisor.store import environments

_ANSWER_SECONDS = 5


class WarmSandboxUnfit(BackendUnavailable):
    """The request that claimed it can still be served by a cold start."""


async def stand_by(services: Services, environment: Environment, sandbox: Sandbox) -> None:
    """Return when the sandbox has been claimed, or has ended."""
    database, clock, environment_id = services.database, services.clock, sandbox.spec.sandbox_id
    fault: str | None = "its sandbox died"
    try:
        if environment.state != State.WARMING:
            await sandbox.agent.attach()
            # A row from a backup can say WARM_IDLE of a sandbox that has had a user since.
            await require_pristine(sandbox)
        elif start := environment.mailbox.pending(Start):
            environment.mailbox.answer(*start)
            await sandbox.start()
            await sandbox.agent.call(WarmUp())
            environment.update(await database.write(environments.make_ready, environment.row))
        else:
            environment.update(await database.write(environments.retire, environment_id, clock()))
            return
        channel = await sandbox.agent.connect()
        _require_first_agent(sandbox)
        async with cancel_when(channel.closed.wait):
            await environment.until(lambda: environment.state not in states.WARM)
            return
    except (ExecServiceError, SandboxGone) as error:
        fault = str(error)
    environment.update(await database.write(environments.retire, environment_id, clock(), fault))


async def require_pristine(sandbox: Sandbox, *, and_reconfigure: bool = False) -> None:
    """Raise WarmSandboxUnfit unless it is unused, and has room for a user's files."""
    try:
        sandbox.backend.require_room()
    except ExecServiceError as error:
        raise WarmSandboxUnfit(error.message) from None
    try:
        if and_reconfigure:
            is_pristine = await sandbox.reconfigure_if_pristine(_ANSWER_SECONDS)
        else:
            found = await sandbox.agent.call(control.Inspect(), answer_within=_ANSWER_SECONDS)
            is_pristine = found.is_pristine
    except ExecServiceError as error:
        raise WarmSandboxUnfit(f"the warm sandbox did not answer: {error}") from None
    _require_first_agent(sandbox)
    if not is_pristine:
        raise WarmSandboxUnfit("the warm sandbox had been used")


def _require_first_agent(sandbox: Sandbox) -> None:
    """Any call restarts a dead agent, and the new one cannot know whether there was a user."""
    if sandbox.agent.restart_count:
        raise WarmSandboxUnfit("its sandbox died")
