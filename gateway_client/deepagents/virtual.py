"""Agents take `/` for their workspace. The sandbox's own folders keep their meaning."""

from gateway_client.contract import paths
from gateway_client.contract.errors import InvalidPath


def to_real(path: str) -> str:
    if not path.startswith("/"):
        raise InvalidPath(f"{path!r:.200} must be an absolute path")
    tidy = "".join(f"/{name}" for name in path.split("/") if name not in ("", "."))
    return tidy if paths.is_within(tidy, paths.TOOL_ROOTS) else paths.WORKSPACE + tidy


def as_asked(real: str, asked: str) -> str:
    """A path found under `asked`, spelled the same way unless it would then mean another."""
    short = real.removeprefix(paths.WORKSPACE)
    was_real = paths.is_within(asked, paths.TOOL_ROOTS)
    return real if was_real or paths.is_within(short, paths.TOOL_ROOTS) else short
