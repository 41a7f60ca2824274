"""Refuses a field that is past its limit."""

from collections.abc import Mapping

from gateway_client.contract.errors import PayloadTooLarge


def require_at_most(field: str, size: int, limit: int) -> None:
    if size > limit:
        raise PayloadTooLarge(f"{field}: {size} bytes is past the limit of {limit:d}")


def require_small_variables(variables: Mapping[str, str], limit: int) -> None:
    size = sum(len(f"{name}={value}".encode()) for name, value in variables.items())
    require_at_most("env", size, limit)
