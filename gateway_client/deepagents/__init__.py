"""A sandbox backend for LangChain's deepagents. It needs the `deepagents` extra."""

from gateway_client.deepagents.backend import ContainerSandboxBackend

__all__ = ["ContainerSandboxBackend"]
