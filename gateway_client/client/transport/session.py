"""Signs, sends and retries calls, and turns answers into results or errors."""

import contextlib
import random
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import httpx
from pydantic import BaseModel, ValidationError

from gateway_client.client.transport.connections import CONNECT_SECONDS, Connections, NoAnswer
from gateway_client.client.transport.io import Io
from gateway_client.contract import errors, signing
from gateway_client.contract.admin.routes import HEALTH, Route
from gateway_client.contract.auth import ADMIN_TOKEN_HEADER, CALL_ID_HEADER
from gateway_client.contract.fields import ErrorResponse, as_request_error
from gateway_client.contract.tools import ResponseT, Tool

T = TypeVar("T")

ANSWER_SECONDS = 90
# Creating and destroying move up to several GiB of files.
TRANSFER_SECONDS = 3600
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 2
_LARGE_BODY_BYTES = 2**20
# An attempt that ends sooner with no answer was refused, and not timed out by a proxy.
_SHORTEST_PROXY_TIMEOUT_SECONDS = 0.5
# What a proxy answers when the service is down or slow. 524 is Cloudflare's timeout.
_NO_ANSWER_STATUSES = (502, 503, 504, 524)
_JSON = {"Content-Type": "application/json"}


@dataclass(frozen=True)
class SignedCaller:
    """The credentials and the retry policy of a client, over its connections."""

    io: Io
    connections: Connections
    hmac_secret: str = field(repr=False)
    admin_token: str | None = field(repr=False)
    retry_seconds: float

    async def call_tool(
        self,
        tool: Tool[Any, ResponseT],
        auth: Mapping[str, object],
        fields: Mapping[str, Any],
        wait: float = ANSWER_SECONDS,
        amend: Callable[[], Mapping[str, object]] = dict,
    ) -> ResponseT:
        """Call a tool, with retries. Raises the ExecServiceError that the service answers with.

        `amend` returns the fields that are worked out anew for each attempt.
        """
        sign, call_id = self.signer(tool, auth, fields, amend), secrets.token_hex(16)

        async def attempt() -> ResponseT:
            nonlocal call_id
            response = await self._send_call(tool.path, call_id, sign(), wait)
            try:
                return self.parse(response, tool.response)
            except errors.ExecServiceError as error:
                # Under the same id, a retry would be given this error again. A refusal for load
                # may be of this attempt alone, while the call goes on.
                if not isinstance(error, NoAnswer | errors.TooManyCalls | errors.Overloaded):
                    call_id = secrets.token_hex(16)
                raise

        return await self.with_retries(attempt, wait)

    async def _send_call(self, path: str, call_id: str, body: bytes, wait: float) -> httpx.Response:
        if response := await self.connections.send_call(path, call_id, body, wait):
            return response
        headers = _JSON | {CALL_ID_HEADER: call_id}
        if len(body) > _LARGE_BODY_BYTES:
            permit = signing.large_body_permit(self.hmac_secret, int(time.time()))
            headers[signing.LARGE_BODY_HEADER] = permit
        return await self.connections.send("POST", path, headers, body, wait)

    def signer(
        self,
        tool: Tool[Any, Any],
        auth: Mapping[str, object],
        fields: Mapping[str, Any],
        amend: Callable[[], Mapping[str, object]] = dict,
    ) -> Callable[[], bytes]:
        """Return a function that signs the request, with a new nonce and one idempotency key."""
        if "idempotency_key" in tool.request.model_fields and not fields.get("idempotency_key"):
            fields = {**fields, "idempotency_key": secrets.token_hex(16)}
        arguments = _checked(tool.request, fields).model_dump(exclude_unset=True)

        def sign() -> bytes:
            context = {**auth, "issued_at": int(time.time()), "nonce": secrets.token_hex(16)}
            body = {**arguments, **amend(), "auth_context": context}
            try:
                context["token"] = signing.sign(self.hmac_secret, "POST", tool.path, body)
            except ValueError as error:
                raise errors.InvalidRequest(
                    f"the request cannot be sent as JSON: {error}"
                ) from None
            return signing.canonical_json(body)

        return sign

    async def call_route(
        self,
        route: Route[Any, ResponseT],
        fields: Mapping[str, Any],
        admin_token: str | None,
        wait: float = ANSWER_SECONDS,
    ) -> ResponseT:
        """Call an admin route, with retries. Raises AuthenticationFailed if there is no token."""
        token = admin_token or self.admin_token
        if not token:
            raise errors.AuthenticationFailed(
                f"{route.path} needs an admin token, and the client has none"
            )
        arguments = _checked(route.request, fields).model_dump(mode="json", exclude_unset=True)
        path = route.path.format_map(
            {name: quote(arguments.pop(name), safe="") for name in route.path_fields}
        )
        if route.method == "GET":
            target, content = f"{path}?{urlencode(arguments)}", b""
        else:
            target, content = path, signing.canonical_json(arguments)
        headers = {**_JSON, ADMIN_TOKEN_HEADER: token}

        async def attempt() -> ResponseT:
            response = await self.connections.send(route.method, target, headers, content, wait)
            return self.parse(response, route.response)

        return await self.with_retries(attempt)

    async def probe(self, route: Route[Any, ResponseT]) -> ResponseT:
        """One quick attempt. A probe's 503 is an answer like any other."""
        response = await self.connections.send(route.method, route.path, {}, b"", CONNECT_SECONDS)
        return self.parse(response, route.response, success=(200, 503))

    async def with_retries(self, attempt: Callable[[], Awaitable[T]], resume_for: float = 0) -> T:
        """Repeat `attempt` while the service is unreachable or busy, then raise its last error.

        For `resume_for` seconds, a long attempt that is cut off while the service is up does not
        count against `retry_seconds`.
        """
        resume_until, was_cut_off = time.monotonic() + resume_for, False
        give_up, pause = None, _FIRST_PAUSE_SECONDS
        while True:
            try:
                if was_cut_off:
                    await self._require_reachable()
                    was_cut_off = False
                long_from = time.monotonic() + _SHORTEST_PROXY_TIMEOUT_SECONDS
                return await attempt()
            except errors.ExecServiceError as error:
                is_long = long_from < time.monotonic() < resume_until
                if isinstance(error, NoAnswer) and is_long and not was_cut_off:
                    give_up, pause, was_cut_off = None, _FIRST_PAUSE_SECONDS, True
                is_transient = error.retry_after or isinstance(error, errors.ComputeUnavailable)
                has_waited = error.waited_seconds is not None
                if not is_transient or has_waited or isinstance(error, errors.NoSuitableBackend):
                    raise
                give_up = give_up or time.monotonic() + self.retry_seconds
                if time.monotonic() + error.retry_after + pause > give_up:
                    raise
                await self.io.sleep(error.retry_after + pause * random.uniform(0.5, 1))
            pause = min(pause * 2, _LONGEST_PAUSE_SECONDS)

    async def _require_reachable(self) -> None:
        """Raise NoAnswer if the service is down. A proxy that hides the probe proves nothing."""
        try:
            await self.probe(HEALTH)
        except NoAnswer:
            raise
        except errors.ExecServiceError:
            return

    def parse(
        self, response: httpx.Response, model: type[ResponseT], success: tuple[int, ...] = (200,)
    ) -> ResponseT:
        """Return the response as a `model`, or raise the error that it holds."""
        if response.status_code in success:
            with contextlib.suppress(ValidationError):
                return model.model_validate_json(response.content)
        error = self._error_in(response)
        wait = response.headers.get("retry-after", "")
        if response.status_code in (429, 503) and wait.isdecimal():
            error.retry_after = int(wait[:9])
        raise error

    def _error_in(self, response: httpx.Response) -> errors.ExecServiceError:
        status = response.status_code
        try:
            refusal = ErrorResponse.model_validate_json(response.content)
        except ValidationError:
            return self._foreign_error(status)
        fallback = errors.ComputeUnavailable if status == 503 else errors.ExecServiceError
        error = error_from(refusal, fallback)
        error.status = status
        return error

    def _foreign_error(self, status: int) -> errors.ExecServiceError:
        route = self.connections.route
        if status == errors.PayloadTooLarge.status:
            return errors.PayloadTooLarge(
                f"a proxy in front of the service at {route} refused the request as too large"
                " (413); raise its limit, which is client_max_body_size in nginx"
            )
        kind = NoAnswer if status in _NO_ANSWER_STATUSES else errors.ExecServiceError
        return kind(f"{route} gave an answer that is not the service's ({status})")


def error_from(
    refusal: ErrorResponse, fallback: type[errors.ExecServiceError] = errors.ExecServiceError
) -> errors.ExecServiceError:
    """Build the exception for an error response. `fallback` is for a code that is not known."""
    error = errors.ERRORS_BY_CODE.get(refusal.code, fallback)(
        refusal.error,
        request_id=refusal.request_id,
        environment_id=refusal.environment_id,
        state=refusal.state,
    )
    error.code, error.waited_seconds = refusal.code, refusal.waited_seconds
    return error


def _checked(model: type[BaseModel], fields: Mapping[str, Any]) -> BaseModel:
    """Raises what the service would, without the round trip."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise as_request_error(error) from None
