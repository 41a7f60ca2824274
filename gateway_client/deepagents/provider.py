"""The sandbox provider `exec-service` of deepagents-code, which finds it by its entry point."""

from typing import Any

from deepagents_code.integrations import sandbox_provider

from gateway_client.client.blocking import SyncComputeClient
from gateway_client.client.handles import EnvironmentRef
from gateway_client.client.lazy import LazyEnvironment
from gateway_client.contract import errors
from gateway_client.contract.environments import State
from gateway_client.contract.paths import WORKSPACE
from gateway_client.deepagents.backend import ContainerSandboxBackend

_USER = _THREAD = "deepagents-code"


class ExecServiceProvider(sandbox_provider.SandboxProvider):  # type: ignore[misc]
    """It is also built just to be listed, so it reads its variables only when it is used."""

    @property
    def metadata(self) -> Any:
        return sandbox_provider.SandboxProviderMetadata(name="exec-service", working_dir=WORKSPACE)

    def get_or_create(
        self, *, sandbox_id: str | None = None, **options: Any
    ) -> ContainerSandboxBackend:
        """`options` are those of `create_environment`, such as `resource_class`."""
        client = SyncComputeClient.from_env()
        sandbox = LazyEnvironment(client, _USER, _THREAD, **options)
        if sandbox_id:
            sandbox.made = EnvironmentRef(sandbox_id, _USER, _THREAD)
        try:
            state = client.get_environment_status(sandbox.get()).state
        except errors.EnvironmentNotFound as error:
            raise sandbox_provider.SandboxNotFoundError(f"{sandbox_id}: {error}") from error
        if state != State.RUNNING:
            raise sandbox_provider.SandboxNotFoundError(f"{sandbox_id} is {state}")
        return ContainerSandboxBackend(sandbox)

    def delete(self, *, sandbox_id: str, **_: Any) -> None:
        with SyncComputeClient.from_env() as client:
            client.destroy_environment(EnvironmentRef(sandbox_id, _USER, _THREAD))
