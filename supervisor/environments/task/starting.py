"""The phases that give an environment its sandbox: CREATING, WARM_BINDING and RESUMING.

The first two end in RUNNING, or in FAILED and unbilled. The last ends in RUNNING or PAUSED.
"""

import contextlib
from datetime import datetime
from functools import partial

import trio

from gateway_client.contract import errors
from gateway_client.contract.environments import State
from gateway_client.contract.errors import ExecServiceError
from gateway_client.contract.paths import WORKSPACE
from runtime.backends.sandbox import Sandbox
from runtime.concurrency.nurseries import cancel_when
from runtime.protocol.files import UnpackImageFiles
from supervisor.environments.environment import Environment
from supervisor.environments.fork_barrier import ForkBarrier, interrupted
from supervisor.environments.mailbox import Claimed, FreeSandbox, Start
from supervisor.environments.services import Services
from supervisor.environments.task import warm
from supervisor.environments.task.phase import Phase
from supervisor.environments.transfer.baseline import Baseline
from supervisor.environments.transfer.inputs import place_inputs
from supervisor.files.file_system import TREE_SECONDS
from supervisor.model.rows import EnvironmentRow, Launch
from supervisor.skills.projection import Projection
from supervisor.snapshots.service import Snapshots
from supervisor.store import environments, launches, pauses
from supervisor.store.database import Transaction
from supervisor.workdirs.folder import require_present


class Starting(Phase):
    def __init__(
        self,
        services: Services,
        environment: Environment,
        snapshots: Snapshots,
        sandbox: Sandbox,
        launch: Launch,
    ) -> None:
        super().__init__(services, environment)
        self._snapshots, self._sandbox, self._launch = snapshots, sandbox, launch
        self._baseline = Baseline()

    async def run(self, skills: Projection) -> Baseline | None:
        """Return what is known of the files, unless an earlier sandbox has published some."""
        environment, is_resuming = self._environment, self._row.state == State.RESUMING
        starts = self._mailbox.pending(Start, Claimed)
        self._mailbox.answer(*starts)
        fork = next((each.fork for each in starts if isinstance(each, Start)), None)
        try:
            if not starts:
                raise errors.ComputeUnavailable("the service was interrupted while starting it")
            row = await (self._start_child(fork, skills) if fork else self._start(skills))
        except ExecServiceError as error:
            if fork:
                fork.fail(error)
            await self._fail(error)
            environment.started.settle(error)
            return None
        finally:
            if fork:
                fork.fail(interrupted())
        environment.touch()
        environment.update(row)
        if fork:
            # An agent that is out of reach gets its deadline when it is attached again.
            self._sandbox.deadline = self._deadline()
            with contextlib.suppress(ExecServiceError):
                await self._sandbox.reconfigure()
        environment.started.settle(None)
        return None if is_resuming else self._baseline

    async def _start(self, skills: Projection) -> EnvironmentRow:
        """Make the sandbox ready for user code, and start its clock and its bill."""
        sandbox, launch, row = self._sandbox, self._launch, self._row
        assert row.max_runtime_seconds
        sandbox.variables = launch.variables
        if launch.workdir:
            await trio.to_thread.run_sync(require_present, launch.workdir)
        # If a warm sandbox gets no file, one round trip both checks it and starts its clock.
        stays_empty = row.state == State.WARM_BINDING and not (
            launch.inputs or launch.archives or sandbox.has_image_files or await skills.has_grants()
        )
        if not stays_empty:
            await (
                self._restore(with_inputs=row.state == State.CREATING)
                if row.snapshot_id
                else self._fill()
            )
            await skills.refresh()
        now = self._services.clock()
        sandbox.deadline = trio.current_time() + row.max_runtime_seconds - row.runtime_seconds(now)
        if stays_empty:
            await warm.require_pristine(sandbox, and_reconfigure=True)
        else:
            await sandbox.reconfigure()
        return await self._services.database.write(partial(self._begin, self._environment.row), now)

    async def _start_child(self, fork: ForkBarrier, skills: Projection) -> EnvironmentRow:
        await fork.copied.wait()
        await self._restore(with_inputs=False)
        await skills.refresh()
        return await fork.begin(partial(self._begin, self._environment.row))

    async def _fill(self) -> None:
        sandbox, launch = self._sandbox, self._launch
        is_warm = self._row.state == State.WARM_BINDING
        await (warm.require_pristine(sandbox) if is_warm else sandbox.start())
        await self._place_inputs()
        # An archive or a workdir continues an earlier workspace, which had the image's files.
        is_continued = launch.workdir or any(each.root == WORKSPACE for each in launch.archives)
        if sandbox.has_image_files and not is_continued:
            await sandbox.agent.call(UnpackImageFiles(), answer_within=TREE_SECONDS)

    async def _restore(self, with_inputs: bool) -> None:
        """Start from the row's snapshot. Only a create brings inputs that this does not have."""
        sandbox, launch, row = self._sandbox, self._launch, self._row
        assert row.snapshot_id
        contents = None
        async with cancel_when(self._until_abandoned):
            contents = await self._snapshots.start_from(row.snapshot_id, sandbox)
        if contents is None:
            raise errors.ComputeUnavailable("a force_destroy ended it while its files were copied")
        inputs = {each.mount_path: each for each in contents.inputs}
        if with_inputs:
            await self._place_inputs()
            inputs |= {each.mount_path: each for each in launch.inputs}
        else:
            inputs = {
                each.mount_path: each for each in launch.inputs if not each.read_only
            } | inputs
        launch.inputs, launch.base_id = list(inputs.values()), sandbox.spec.base_id

    async def _place_inputs(self) -> None:
        if not (self._launch.inputs or self._launch.archives):
            return
        async with cancel_when(self._until_abandoned):
            self._baseline = await place_inputs(self._sandbox, self._services.objects, self._launch)
            return
        raise errors.ComputeUnavailable("a force_destroy ended it while its inputs were copied")

    def _begin(
        self, row: EnvironmentRow, transaction: Transaction, now: datetime
    ) -> EnvironmentRow:
        if row.snapshot_id:
            launches.update(transaction, row.environment_id, self._launch.model_dump_json())
        if row.state == State.RESUMING:
            return pauses.resume(transaction, row, now, {})
        changes = {"started_at": now, "last_seen_at": now, "snapshot_id": None}
        return environments.transition(transaction, row, State.RUNNING, changes)

    async def _fail(self, error: ExecServiceError) -> None:
        if self._row.state == State.RESUMING:
            await self._become(State.PAUSED, gpus=())
            self._mailbox.post(FreeSandbox())
            return
        # The key is freed, so that the same request can be tried again.
        await self._become(
            State.FAILED,
            error=error.message,
            idempotency_key=None,
            finished_at=self._services.clock(),
            is_free=self._row.is_free or isinstance(error, warm.WarmSandboxUnfit),
        )
