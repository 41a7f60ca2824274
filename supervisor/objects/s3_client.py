"""Builds the aiobotocore client, with its credentials, its region and its retries."""

import re
from contextlib import AbstractAsyncContextManager
from typing import Any

import httpx2
import trio
from aiobotocore.config import AioConfig
from aiobotocore.credentials import AioCredentials
from aiobotocore.httpxsession import HttpxSession

from gateway_client.s3.credentials import ChainCredentials
from supervisor.objects.settings import ObjectStorageSettings

ATTEMPTS, CONNECTIONS = 3, 64
_REGION_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?")
_REGION_ELEMENT = re.compile(r"<Region>(.*?)</Region>")


def create_client(
    session: Any, settings: ObjectStorageSettings
) -> AbstractAsyncContextManager[Any]:
    """Nothing is sent, and no credentials are fetched, until the client is used."""
    config = AioConfig(
        http_session_cls=HttpxSession,
        # Slots and fail_if_stalled bound the waits, across all attempts.
        connector_args={"write_timeout": None, "pool_timeout": None},
        max_pool_connections=CONNECTIONS,
        connect_timeout=5,
        read_timeout=None,
        retries={"mode": "standard", "total_max_attempts": ATTEMPTS},
        signature_version="s3v4",
        # With many small files, these two are a tenth of each call.
        user_agent="exec-service",
        parameter_validation=False,
        # Many S3-compatible stores lack the newer checksums. A signed payload has the store
        # verify each body's SHA-256 anyway.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3={
            "addressing_style": "path" if settings.force_path_style else "virtual",
            "payload_signing_enabled": True,
        },
    )
    # Without this, aiobotocore uses asyncio for whatever it builds by itself.
    session.set_default_client_config(AioConfig(http_session_cls=HttpxSession))
    session.register_component("credential_provider", _TrioCredentials(settings.region))
    session.register("needs-retry.s3", _wait_if_throttled)
    opening: AbstractAsyncContextManager[Any] = session.create_client(
        "s3",
        endpoint_url=settings.endpoint,
        region_name=settings.region,
        aws_access_key_id=settings.access_key and settings.access_key.get_secret_value(),
        aws_secret_access_key=settings.secret_key and settings.secret_key.get_secret_value(),
        config=config,
    )
    return opening


def _wait_if_throttled(response: Any, attempts: int, **_: object) -> float | None:
    """Google Cloud Storage and R2 allow one write a second to a key, and then answer 429."""
    return 1 if response and response[0].status_code == 429 and attempts < ATTEMPTS else None


class _TrioCredentials(AioCredentials):  # type: ignore[misc]
    """A refresh runs in its own thread, so cancelling a transfer does not interrupt it."""

    def __init__(self, region: str) -> None:
        super().__init__("", "")
        self._chain = ChainCredentials(region)
        # Waiters must not take threads from the database.
        self._threads = trio.CapacityLimiter(CONNECTIONS)

    async def load_credentials(self) -> "_TrioCredentials":
        return self

    async def get_frozen_credentials(self) -> Any:
        return self._chain.peek() or await trio.to_thread.run_sync(
            self._chain.get_frozen_credentials, abandon_on_cancel=True, limiter=self._threads
        )


class BucketRegion:
    """The region for presigned URLs. botocore follows redirects only for requests that it sends."""

    def __init__(self, client: Any) -> None:
        self.name: str = client.meta.region_name
        self._is_learned = False
        client.meta.events.register_last("before-endpoint-resolution.s3", self._choose_endpoint)
        client.meta.events.register("before-sign.s3", self._choose_signature)

    def learn(self, response: httpx2.Response) -> None:
        """Use the region that a redirect or a rejected signature names. Its body must be read."""
        if response.status_code in {301, 307, 400}:
            element = _REGION_ELEMENT.search(response.text)
            name = response.headers.get("x-amz-bucket-region") or (element[1] if element else "")
            if _REGION_NAME.fullmatch(name):
                self.name, self._is_learned = name, True

    def _choose_endpoint(self, builtins: dict[str, Any], context: Any, **_: object) -> None:
        if self._is_learned or context.get("is_presign_request"):
            builtins["AWS::Region"] = self.name

    def _choose_signature(self, request: Any, **_: object) -> None:
        if request.context.get("is_presign_request"):
            request.context.setdefault("signing", {})["region"] = self.name
