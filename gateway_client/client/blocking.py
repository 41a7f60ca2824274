"""The blocking client. Its methods are ComputeClient's own, run over BlockingIo."""

import contextlib
import functools
import os
import ssl
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from gateway_client.client.calls.base import Observer
from gateway_client.client.calls.ports import SyncPortConnection
from gateway_client.client.compute import ComputeClient
from gateway_client.client.terminal_connection import SyncTerminalConnection
from gateway_client.client.transport.io import BlockingIo, finish
from gateway_client.contract.admin.routes import ResponseT, Route
from gateway_client.objects.store import Objects

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


class _NeverSuspending(ComputeClient):
    _io_class = BlockingIo


class _BlockingContext(Generic[T]):
    def __init__(self, manager: AbstractAsyncContextManager[T]) -> None:
        self._manager = manager

    def __enter__(self) -> T:
        return finish(self._manager.__aenter__())

    def __exit__(self, *exception: Any) -> bool | None:
        return finish(self._manager.__aexit__(*exception))


def _blocking(
    method: Callable[Concatenate[ComputeClient, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["SyncComputeClient", P], T]:
    @functools.wraps(method)
    def call(self: "SyncComputeClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(method(self._client, *args, **kwargs))

    return call


def _direct(
    method: Callable[Concatenate[ComputeClient, P], T],
) -> Callable[Concatenate["SyncComputeClient", P], T]:
    @functools.wraps(method)
    def call(self: "SyncComputeClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return method(self._client, *args, **kwargs)

    return call


def _blocking_context(
    method: Callable[Concatenate[ComputeClient, P], AbstractAsyncContextManager[T]],
) -> Callable[Concatenate["SyncComputeClient", P], AbstractContextManager[T]]:
    @functools.wraps(method)
    def call(
        self: "SyncComputeClient", /, *args: P.args, **kwargs: P.kwargs
    ) -> _BlockingContext[T]:
        return _BlockingContext(method(self._client, *args, **kwargs))

    return call


def _blocking_connection(
    method: Callable[Concatenate[ComputeClient, P], AbstractAsyncContextManager[T]],
    as_blocking: Callable[[T], U],
) -> Callable[Concatenate["SyncComputeClient", P], AbstractContextManager[U]]:
    @functools.wraps(method)
    @contextlib.contextmanager
    def call(self: "SyncComputeClient", /, *args: P.args, **kwargs: P.kwargs) -> Iterator[U]:
        with _BlockingContext(method(self._client, *args, **kwargs)) as connection:
            yield as_blocking(connection)

    return call


def _blocking_iterator(
    method: Callable[Concatenate[ComputeClient, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate["SyncComputeClient", P], Iterator[T]]:
    @functools.wraps(method)
    def call(self: "SyncComputeClient", /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        parts = method(self._client, *args, **kwargs)
        try:
            with contextlib.suppress(StopAsyncIteration):
                while True:
                    yield finish(anext(parts))
        finally:
            finish(parts.aclose())

    return call


class SyncComputeClient:
    """The blocking client of the service. It has the same methods as ComputeClient.

    Threads and forked processes may share one. Keep it for the life of the program, since it holds
    its connections open, and end it with `close` or a `with` block.

    A command that fails or times out is a result, not an exception. Every call can raise the errors
    that are listed on ComputeClient.
    """

    def __init__(
        self,
        url: str,
        hmac_secret: str,
        admin_token: str | None = None,
        *,
        objects: Objects | None = None,
        retry_seconds: float = 15,
        verify: ssl.SSLContext | bool = True,
    ) -> None:
        """Build a client. Nothing is sent until the first call.

        Args:
            url: The service's address, such as `http://127.0.0.1:9020`.
            hmac_secret: The secret that signs tool calls.
            admin_token: Needed only for the admin methods.
            objects: The object store for the files of `job`. Unset, it is built from the STORAGE_*
                variables on first use.
            retry_seconds: How long to retry a call while the service is unreachable or busy.
            verify: An SSL context, for a private authority or mutual TLS.
        """
        self._client: ComputeClient = _NeverSuspending(
            url,
            hmac_secret,
            admin_token,
            objects=objects,
            retry_seconds=retry_seconds,
            verify=verify,
        )

    @classmethod
    def from_env(cls, environ: Mapping[str, str] = os.environ, **options: Any) -> Self:
        """Build a client from EXECUTION_SERVICE_URL and EXECUTION_HMAC_SECRET.

        EXECUTION_ADMIN_TOKEN and the EXECUTION_TLS_* variables are optional. `options` go to the
        constructor.

        Raises:
            ValueError: A required variable is not set, or a TLS file cannot be loaded.
        """
        client = cls.__new__(cls)
        client._client = _NeverSuspending.from_env(environ, **options)
        return client

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    job = _blocking_context(ComputeClient.job)
    close = _blocking(ComputeClient.close)
    fetch_artifacts = _blocking(ComputeClient.fetch_artifacts)
    create_environment = _blocking(ComputeClient.create_environment)
    list_environments = _blocking(ComputeClient.list_environments)
    get_environment_status = _blocking(ComputeClient.get_environment_status)
    destroy_environment = _blocking(ComputeClient.destroy_environment)
    execute_command = _blocking(ComputeClient.execute_command)
    stream_command = _blocking_iterator(ComputeClient.stream_command)
    follow_command = _blocking_iterator(ComputeClient.follow_command)
    start_command = _blocking(ComputeClient.start_command)
    list_commands = _blocking(ComputeClient.list_commands)
    read_command_output = _blocking(ComputeClient.read_command_output)
    send_command_input = _blocking(ComputeClient.send_command_input)
    wait_command = _blocking(ComputeClient.wait_command)
    cancel_command = _blocking(ComputeClient.cancel_command)
    execute_in_session = _blocking(ComputeClient.execute_in_session)
    run_python = _blocking(ComputeClient.run_python)
    close_session = _blocking(ComputeClient.close_session)
    open_terminal = _blocking(ComputeClient.open_terminal)
    list_terminals = _blocking(ComputeClient.list_terminals)
    close_terminal = _blocking(ComputeClient.close_terminal)
    connect_terminal = _blocking_connection(ComputeClient.connect_terminal, SyncTerminalConnection)
    terminal_ticket = _direct(ComputeClient.terminal_ticket)
    sync_outputs = _blocking(ComputeClient.sync_outputs)
    add_inputs = _blocking(ComputeClient.add_inputs)
    extend_environment = _blocking(ComputeClient.extend_environment)
    snapshot_environment = _blocking(ComputeClient.snapshot_environment)
    list_snapshots = _blocking(ComputeClient.list_snapshots)
    delete_snapshot = _blocking(ComputeClient.delete_snapshot)
    roll_back_environment = _blocking(ComputeClient.roll_back_environment)
    fork_environment = _blocking(ComputeClient.fork_environment)
    pause_environment = _blocking(ComputeClient.pause_environment)
    resume_environment = _blocking(ComputeClient.resume_environment)
    read_file = _blocking(ComputeClient.read_file)
    write_file = _blocking(ComputeClient.write_file)
    edit_file = _blocking(ComputeClient.edit_file)
    list_dir = _blocking(ComputeClient.list_dir)
    grep_files = _blocking(ComputeClient.grep_files)
    glob_files = _blocking(ComputeClient.glob_files)
    upload_file = _blocking(ComputeClient.upload_file)
    download_file = _blocking(ComputeClient.download_file)
    save_file = _blocking(ComputeClient.save_file)
    delete_file = _blocking(ComputeClient.delete_file)
    move_file = _blocking(ComputeClient.move_file)
    watch_files = _blocking(ComputeClient.watch_files)
    connect_port = _blocking_connection(ComputeClient.connect_port, SyncPortConnection)
    expose_port = _blocking(ComputeClient.expose_port)
    list_previews = _blocking(ComputeClient.list_previews)
    revoke_preview = _blocking(ComputeClient.revoke_preview)
    get_environment_history = _blocking(ComputeClient.get_environment_history)
    get_resource_usage = _blocking(ComputeClient.get_resource_usage)
    begin_run = _blocking(ComputeClient.begin_run)
    end_run = _blocking(ComputeClient.end_run)
    create_workdir = _blocking(ComputeClient.create_workdir)
    list_workdirs = _blocking(ComputeClient.list_workdirs)
    get_workdir = _blocking(ComputeClient.get_workdir)
    delete_workdir = _blocking(ComputeClient.delete_workdir)
    list_workdir_files = _blocking(ComputeClient.list_workdir_files)
    glob_workdir_files = _blocking(ComputeClient.glob_workdir_files)
    grep_workdir_files = _blocking(ComputeClient.grep_workdir_files)
    preview_workdir_file = _blocking(ComputeClient.preview_workdir_file)
    download_workdir_file = _blocking(ComputeClient.download_workdir_file)
    save_workdir_file = _blocking(ComputeClient.save_workdir_file)
    upload_workdir_file = _blocking(ComputeClient.upload_workdir_file)
    unpack_workdir_files = _blocking(ComputeClient.unpack_workdir_files)
    delete_workdir_file = _blocking(ComputeClient.delete_workdir_file)
    hash_workdir_files = _blocking(ComputeClient.hash_workdir_files)
    list_skills = _blocking(ComputeClient.list_skills)
    grant_skill = _blocking(ComputeClient.grant_skill)
    revoke_skill = _blocking(ComputeClient.revoke_skill)
    smoke_test = _blocking(ComputeClient.smoke_test)
    check_health = _blocking(ComputeClient.check_health)
    check_ready = _blocking(ComputeClient.check_ready)
    check_poll_available = _blocking(ComputeClient.check_poll_available)
    readiness = _blocking(ComputeClient.readiness)
    list_pending_usage = _blocking(ComputeClient.list_pending_usage)
    mark_usage_settled = _blocking(ComputeClient.mark_usage_settled)
    mark_artifacts_registered = _blocking(ComputeClient.mark_artifacts_registered)
    list_all_environments = _blocking(ComputeClient.list_all_environments)
    list_tokens = _blocking(ComputeClient.list_tokens)
    register_token = _blocking(ComputeClient.register_token)
    revoke_tokens = _blocking(ComputeClient.revoke_tokens)
    add_image = _blocking(ComputeClient.add_image)
    follow_image = _blocking(ComputeClient.follow_image)
    list_images = _blocking(ComputeClient.list_images)
    remove_image = _blocking(ComputeClient.remove_image)

    def mcp_token(
        self, *, user_id: str, thread_id: str, lifetime_seconds: int = 3600, **terms: Any
    ) -> str:
        """Return a signed bearer token for /mcp. Nothing is sent to the service.

        `terms` are further fields of `contract.tokens.Grant`, such as `max_minutes`,
        `resource_class` or `workdir_id`.

        Raises:
            InvalidRequest: A term is unknown or invalid, or the lifetime is over 30 days.
            WrongFileMode: `workdir_id` is combined with `artifact_prefix` or
                `sync_interval_seconds`.
        """
        return self._client.mcp_token(
            user_id=user_id, thread_id=thread_id, lifetime_seconds=lifetime_seconds, **terms
        )

    # Spelled out, because _blocking cannot carry a method's own type variable.
    def admin(self, route: Route[Any, ResponseT], /, **fields: Any) -> ResponseT:
        """Call any admin route, as in `admin(routes.DRAIN_BACKEND, backend_id="local")`.

        `fields` are those of the route's request model.

        Raises:
            NotFound: The route names a backend, pool or record that does not exist.
            AuthenticationFailed: The admin token is missing or wrong.
            ExecServiceError: Errors common to all calls, such as ComputeUnavailable; see
                ComputeClient.
        """
        return finish(self._client.admin(route, **fields))


def observe(client: ComputeClient | SyncComputeClient, observer: Observer) -> None:
    """Have `observer` called with the response or the exception of each call on a handle."""
    (client._client if isinstance(client, SyncComputeClient) else client)._observer = observer
