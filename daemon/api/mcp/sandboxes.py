"""Finds the sandbox of a token, or starts one with the files that the token's thread has."""

import secrets
from functools import partial

import trio

from daemon.api.invoke import validated
from daemon.api.mcp.earlier_files import EarlierFiles
from gateway_client.contract import errors
from gateway_client.contract.admin.tokens import StartRequest
from gateway_client.contract.auth import ObjectScope, Principal
from gateway_client.contract.environments import State
from gateway_client.contract.paths import WORKSPACE
from gateway_client.contract.snapshots import ResumeEnvironmentRequest
from gateway_client.contract.tokens import Grant
from gateway_client.contract.tools import CREATE_ENVIRONMENT
from runtime.concurrency.nurseries import for_each
from runtime.concurrency.semaphores import KeyedSemaphores
from supervisor.model.calls import Caller
from supervisor.model.rows import EnvironmentRow
from supervisor.objects.store import TRANSFERS_AT_ONCE
from supervisor.store import environments, inherited, tokens
from supervisor.store.database import Transaction
from supervisor.tree.control_plane import ControlPlane

# In the key of a sandbox that began with the files of the one before it.
_CONTINUED = "continued_"
_EMPTY = "an empty /workspace"
_UNUSABLE_FILES = (
    errors.InputObjectMissing,
    errors.InputObjectCorrupt,
    errors.PayloadTooLarge,
    errors.InvalidRequest,
)


class SandboxFinder:
    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane
        self._database = plane.services.database
        self._finding = KeyedSemaphores()

    async def latest(self, grant: Grant) -> EnvironmentRow | None:
        """Return the token's unfinished environment, or else its newest."""
        return await self._database.read(_latest, grant)

    async def running(self, grant: Grant, caller: Caller) -> tuple[str, str | None]:
        """Return the id of the token's sandbox and, if that is new, a notice for the model."""
        # Calls that wait for one sandbox do not add their waits up.
        until = trio.current_time() + self._plane.services.limits.mcp_wait_seconds
        async with self._finding[grant.key_prefix]:
            earlier = await self.latest(grant)
            if earlier and not earlier.finished_at:
                await self._require_usable(earlier)
                return earlier.environment_id, None
            # A create that nobody waited for would be followed by a second one.
            with trio.CancelScope(shield=True):
                files = await self._start(grant, earlier, caller, until)
            started = await self.latest(grant)
        if started is None:
            raise errors.ComputeUnavailable("the sandbox did not start; try again")
        notice = f"A new sandbox was started, with {files}."
        live = self._plane.registry.get(started.environment_id)
        if (sandbox := live and live.sandbox) and sandbox.working_dir != WORKSPACE:
            notice += f" Commands start in {sandbox.working_dir}."
        if sandbox and sandbox.spec.is_root:
            notice += (
                " You can change any file and install packages, but only /workspace is stored:"
                " everything else is new in each sandbox."
            )
        if earlier and earlier.stop_reason != "destroyed":
            notice += (
                f" The one before has ended ({earlier.stop_reason}), and its processes, variables"
                " and /tmp are gone. To list the files that it stored, call destroy_environment"
                f" with environment_id {earlier.environment_id}."
            )
        return started.environment_id, notice

    async def resume(self, grant: Grant, environment_id: str, caller: Caller) -> str | None:
        """Resume the sandbox if it is paused. Return a notice if it has lost its processes."""
        environment = await self._plane.registry.find(environment_id)
        if environment is None:
            return None
        if (state := await environment.settled_state()) not in (State.PAUSED, State.RESUMING):
            return None
        if grant.gateway and state == State.PAUSED:
            # Only its Gateway knows whether a hold still covers it.
            raise errors.EnvironmentPaused(
                "the sandbox has been paused; call destroy_environment, which stores its files,"
                " after which a new one can start"
            )
        principal = Principal(user_id=grant.user_id, thread_id=grant.thread_id)
        seconds = self._plane.services.limits.mcp_wait_seconds
        request = ResumeEnvironmentRequest(environment_id=environment_id, wait_seconds=seconds)
        await self._plane.pauses.resumer.resume(environment, principal, request, caller)
        if environment.stored_row.processes_kept:
            return None
        return "The sandbox was resumed with its files. Its processes and variables are gone."

    async def _require_usable(self, row: EnvironmentRow) -> None:
        if row.state in (State.CREATING, State.WARM_BINDING):
            if environment := self._plane.registry.get(row.environment_id):
                await environment.started.wait()
        elif row.state not in (State.RUNNING, State.PAUSED, State.RESUMING):
            # A second one would hide this one, and its results, from the next destroy.
            raise errors.EnvironmentNotRunning(
                f"the sandbox is {row.state}, and its results are not stored yet;"
                " call destroy_environment, after which a new one can start"
            )

    async def _start(
        self, grant: Grant, earlier: EnvironmentRow | None, caller: Caller, until: float
    ) -> str:
        """Start a sandbox, and return a description of the files that it began with."""
        create = partial(self._create, grant, caller, until)
        if grant.gateway:
            await self._ask_gateway(grant, grant.gateway.gateway_id, earlier, until)
            return "this thread's files in /workspace"
        if grant.workdir_id:
            await create(EarlierFiles())
            return "this thread's files in /workspace"
        files = await self._database.read(_earlier_files, grant) if earlier else EarlierFiles()
        had_files = bool(files)
        while True:
            try:
                await create(files)
            except _UNUSABLE_FILES as error:
                if not files:
                    raise
                if unusable := await self._unusable_objects(files, error):
                    files.drop(unusable)
                    continue
                await create(EarlierFiles())
                return f"{_EMPTY}, since the earlier files cannot be brought back ({error.message})"
            return files.description if had_files else _EMPTY

    async def _unusable_objects(
        self, files: EarlierFiles, error: errors.ExecServiceError
    ) -> set[str]:
        """Find all missing or damaged objects. The error names one, but many may be gone."""
        keys = {key for key in files.object_keys if key in error.message}

        async def check(key: str) -> None:
            if not await self._plane.services.objects.exists(key):
                keys.add(key)

        if isinstance(error, errors.InputObjectMissing):
            await for_each(files.object_keys, check, TRANSFERS_AT_ONCE)
        return keys

    async def _create(
        self, grant: Grant, caller: Caller, until: float, files: EarlierFiles
    ) -> None:
        key = grant.key_prefix + (_CONTINUED if files else "") + secrets.token_hex(8)
        fields = {**grant.create_options(), **files.create_options(), "idempotency_key": key}
        fields["wait_seconds"] = _seconds_until(until)
        request = await validated(CREATE_ENVIRONMENT, fields)
        prefixes = [grant.artifact_prefix] if grant.artifact_prefix else []
        auth = Principal(
            user_id=grant.user_id,
            thread_id=grant.thread_id,
            token_id=grant.token_id,
            object_scope=ObjectScope(read=files.object_keys, write_prefixes=prefixes),
        )
        await self._plane.manager.create(auth, request, caller=caller)
        await self._database.write(
            inherited.save, grant.user_id, grant.key_prefix, key, files.manifest
        )

    async def _ask_gateway(
        self, grant: Grant, gateway_id: str, earlier: EnvironmentRow | None, until: float
    ) -> None:
        assert grant.token_id
        limits, now = self._plane.services.limits, self._plane.services.clock()
        left = await self._database.write(tokens.seconds_left, grant.token_id, grant.user_id, now)
        wanted = grant.max_runtime_seconds or limits.default_runtime_seconds
        request = StartRequest(
            idempotency_key=grant.key_prefix + secrets.token_hex(8),
            grant=grant,
            max_runtime_seconds=min(wanted, left, limits.max_runtime_seconds),
            earlier_environment_id=earlier.environment_id if earlier else None,
            wait_seconds=_seconds_until(until),
        )
        await self._plane.start_requests.ask(gateway_id, request)


def _seconds_until(moment: float) -> float:
    return max(moment - trio.current_time(), 0)


def _latest(transaction: Transaction, grant: Grant) -> EnvironmentRow | None:
    assert grant.token_id
    found = tokens.environments_of(transaction, grant.token_id)
    return environments.get(transaction, found[0]) if found else None


def _earlier_files(transaction: Transaction, grant: Grant) -> EarlierFiles:
    """The results of each sandbox, back to the latest whose first files are known."""
    assert grant.token_id
    manifests = []
    for environment_id in tokens.environments_of(transaction, grant.token_id):
        row, manifest = environments.with_manifest(transaction, environment_id)
        manifests.append(manifest)
        if first := inherited.load(transaction, environment_id):
            manifests.append(first)
            break
        if not (row and (row.idempotency_key or "").startswith(grant.key_prefix + _CONTINUED)):
            break
    files = EarlierFiles()
    for manifest in reversed(manifests):
        files.apply(manifest)
    return files
