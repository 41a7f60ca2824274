"""The tokens of a sandbox. Each derives from its id and one API key's, and ends with that key."""

import base64
import contextlib
import hashlib
import hmac
from collections.abc import AsyncIterator
from functools import cache
from typing import Literal

from daemon.api.e2b.labels import is_sandbox
from daemon.api.e2b.requests import Service
from gateway_client.contract import errors
from gateway_client.contract.auth import Principal
from supervisor.model.rows import EnvironmentRow
from supervisor.store import environments, tokens
from supervisor.store.database import Transaction

Purpose = Literal["access", "traffic"]
"""An `access` token runs code and uses files. A `traffic` token visits the sandbox's ports."""

TRAFFIC_HEADER = "e2b-traffic-access-token"


def token_for(service: Service, purpose: Purpose, environment_id: str, key_id: str) -> str:
    secret = service.authenticator.settings.hmac_secret.get_secret_value().encode()
    message = f"e2b {purpose} token\0{environment_id}\0{key_id}".encode()
    return f"{key_id}.{hmac.digest(secret, message, 'sha256').hex()}"


@contextlib.asynccontextmanager
async def admitted(
    service: Service, purpose: Purpose, environment_id: str, token: bytes
) -> AsyncIterator[Principal]:
    """Yield the sandbox's owner, and cancel the block when the token's key ends.

    Raises AuthenticationFailed, also after such a cancellation.
    """
    key_id = token.rpartition(b".")[0].decode("latin-1")
    if not hmac.compare_digest(token, token_for(service, purpose, environment_id, key_id).encode()):
        raise errors.AuthenticationFailed(f"this needs the sandbox's {purpose} token")
    with service.authenticator.until_revoked(key_id) as scope:
        row = await service.plane.manager.get(environment_id)
        services = service.plane.services
        keys = await services.database.read(tokens.active_keys, str(row.user_id), services.clock())
        if key_id in keys:
            scope.relative_deadline = max((keys[key_id] - services.clock()).total_seconds(), 0)
            yield owner_of(row)
            return
    raise errors.AuthenticationFailed("the API key has been revoked, or has expired")


def owner_of(row: EnvironmentRow) -> Principal:
    assert row.user_id
    assert row.thread_id
    return Principal(user_id=row.user_id, thread_id=row.thread_id)


async def signer_of(
    service: Service, environment_id: str | None, query: dict[str, str], is_write: bool
) -> tuple[str, bytes]:
    """Return the sandbox and the access token with which a file's URL was signed.

    Such a URL names neither, unless its host does, so each that exists is tried.
    """
    services, expiry = service.plane.services, query.get("signature_expiration")
    start = [query.get("path", ""), "write" if is_write else "read", query.get("username", "")]

    def search(transaction: Transaction) -> tuple[str, bytes] | None:
        keys_of = cache(lambda user: tokens.active_keys(transaction, user, services.clock()))
        for row in filter(is_sandbox, environments.unfinished(transaction, environment_id)):
            for key_id in keys_of(row.user_id):
                token = token_for(service, "access", row.environment_id, key_id)
                signed = ":".join([*start, token, *filter(None, [expiry])]).encode()
                expected = b"v1_" + base64.b64encode(hashlib.sha256(signed).digest()).rstrip(b"=")
                if hmac.compare_digest(expected, query["signature"].encode()):
                    return row.environment_id, token.encode()
        return None

    # Anyone can cause a search, so they run one at a time, and off the event loop.
    async with service.locks["signatures"]:
        found = await services.database.read(search)
    if found is None:
        raise errors.AuthenticationFailed("signature: is not that of a sandbox that exists")
    if expiry and not (expiry.isdecimal() and float(expiry) > services.clock().timestamp()):
        raise errors.AuthenticationFailed("signature is already expired")
    return found
