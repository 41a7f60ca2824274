"""A sandbox backend for LangChain's deepagents. It needs the `deepagents` extra.

It may import `client` and `contract`.
"""

from gateway_client.deepagents.backend import ContainerSandboxBackend

__all__ = ["ContainerSandboxBackend"]
