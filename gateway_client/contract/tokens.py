"""Bearer tokens for MCP. Whoever has the signing secret can mint one, and nothing is stored."""

import base64
import hmac
import time
from typing import Annotated

from pydantic import Field, ValidationError

from gateway_client.contract.egress import Allowlist, EgressPolicy
from gateway_client.contract.environments import Budget, CreateEnvironmentRequest, SyncInterval
from gateway_client.contract.errors import AuthenticationFailed
from gateway_client.contract.fields import (
    Count,
    Identifier,
    KeyPrefix,
    RequestModel,
    as_request_error,
)

LONGEST_LIFE_SECONDS = 30 * 86_400
_PREFIX = "mcp1"


class Grant(RequestModel):
    """What a token fixes. Its holder can read all of this, and change none of it."""

    user_id: Identifier
    thread_id: Identifier
    """Tokens that differ only in their expiry share an environment."""
    expires_at: Count
    resource_class: Identifier = "small"
    max_runtime_seconds: Annotated[Count, Field(ge=1)] | None = None
    artifact_prefix: KeyPrefix | None = None
    image_ref: Identifier | None = None
    egress_policy: EgressPolicy | None = None
    egress_allowlist: Allowlist | None = None
    sync_interval_seconds: SyncInterval | None = None
    budget_snapshot: Budget | None = None

    def create_request(self, idempotency_key: str) -> CreateEnvironmentRequest:
        terms = self.model_dump(exclude={"user_id", "thread_id", "expires_at"})
        return CreateEnvironmentRequest(**terms, idempotency_key=idempotency_key)


def make_grant(lifetime_seconds: int, **fields: object) -> Grant:
    try:
        _Lifetime(lifetime_seconds=lifetime_seconds)
        grant = Grant.model_validate({**fields, "expires_at": int(time.time()) + lifetime_seconds})
        grant.create_request("-")
    except ValidationError as error:
        raise as_request_error(error) from None
    return grant


def mint(secret: str, grant: Grant) -> str:
    body = f"{_PREFIX}.{_encoded(grant.model_dump_json(exclude_defaults=True).encode())}"
    return f"{body}.{_signature(secret, body.encode())}"


def verify(secret: str, token: bytes, now: float) -> Grant:
    body, _, signature = token.rpartition(b".")
    prefix, _, claims = body.partition(b".")
    is_signed = hmac.compare_digest(signature, _signature(secret, body).encode())
    if not is_signed or prefix != _PREFIX.encode():
        raise AuthenticationFailed("Authorization: needs a Bearer token from `exec-service token`")
    try:
        grant = Grant.model_validate_json(base64.urlsafe_b64decode(claims + b"=="))
    except ValueError:
        raise AuthenticationFailed("Authorization: the token is of another version") from None
    if now >= grant.expires_at:
        raise AuthenticationFailed("Authorization: the token has expired")
    return grant


class _Lifetime(RequestModel):
    lifetime_seconds: int = Field(ge=1, le=LONGEST_LIFE_SECONDS)


def _signature(secret: str, body: bytes) -> str:
    # With a key of its own, no token can pass for a tool call's signature, or the reverse.
    key = hmac.digest(secret.encode(), b"mcp token", "sha256")
    return _encoded(hmac.digest(key, body, "sha256"))


def _encoded(raw: bytes) -> str:
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")
