"""Pulls and builds images with Podman, and pins each under a tag of the service's own.

The tag's repository says whose image it is. One that was in Podman's storage already is the
operator's, and only loses that tag again.
"""

import json
import tarfile
import zlib
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import IO, Any

import httpx
import trio

from gateway_client.contract.admin.images import CONTAINERFILE_NAMES
from gateway_client.contract.errors import BackendUnavailable, ImageUnusable
from gateway_client.contract.references import qualified, registry_of, repository_of
from runtime.backends.images import Log, PinnedImage
from runtime.backends.local import registry_auth
from runtime.backends.local.podman import PodmanEngine
from runtime.backends.local.podman_api import API_VERSION, NotFound
from runtime.backends.local.podman_spec import BORROWED, OWNED
from runtime.concurrency.semaphores import KeyedSemaphores

_IMAGES = f"/v{API_VERSION}/libpod/images"
_BUILD_OPTIONS = {
    # Cached steps would be images that no registration accounts for.
    "layers": "false",
    "forcerm": "true",
    "httpproxy": "true",
    # Podman's own defaults are past the hard limits of some hosts, where no step would start.
    "ulimits": json.dumps(["nofile=4096:4096", "nproc=4096:4096"]),
}


class PodmanImages:
    """An ImageStore that also builds."""

    def __init__(self, engine: PodmanEngine, auth_file: Path | None, records: Path) -> None:
        """`records` holds a file for each pull under way, so that `release` can undo it."""
        self._records = trio.Path(records)
        self._engine = engine
        self._api = engine.api
        self._auth_file = auth_file
        self._pulling = KeyedSemaphores()

    async def pull(self, image_id: str, reference: str, log: Log) -> PinnedImage:
        """Use the image in Podman's storage if there is one, as `podman run` does."""
        full, record = qualified(reference), self._records / image_id
        if repository_of(full) in (OWNED, BORROWED):
            raise ImageUnusable("that repository is the service's own")
        async with self._pulling[full]:
            if found := await self._inspect(reference):
                log(f"Using {reference} from Podman's storage\n")
                return await self._pin(found, BORROWED, image_id)
            if registry_of(full) == "localhost":
                raise ImageUnusable(f"Podman has no image {reference}")
            query, headers = {"reference": full}, await self._credentials()
            try:
                await self._records.mkdir(mode=0o700, parents=True, exist_ok=True)
                await record.write_text(full)
            except OSError as error:
                raise BackendUnavailable(f"could not record the pull: {error}") from None
            await self._post("the pull", f"{_IMAGES}/pull", query, headers, log)
            with trio.CancelScope(shield=True):
                pulled = await self._require(full)
                others = {repository_of(tag) for tag in pulled["RepoTags"] or () if tag != full}
                pinned = await self._pin(pulled, BORROWED if others - {OWNED} else OWNED, image_id)
                await self._finish_pull(record)
            return pinned

    async def build(self, image_id: str, context: IO[bytes], log: Log) -> PinnedImage:
        """Build through Docker's API, where `FROM python:3` means what it does in Docker."""
        name = await trio.to_thread.run_sync(_containerfile_in, context)
        tag, headers = f"{OWNED}:{image_id}", await self._credentials()
        query = _BUILD_OPTIONS | {"t": tag, "dockerfile": name}
        headers["Content-Type"] = "application/x-tar"
        await self._post("the build", "/v1.40/build", query, headers, log, _parts(context))
        return _pinned(await self._require(tag), tag)

    async def release(self, image_id: str) -> None:
        """Podman refuses while a container uses the image, and keeps one that has other tags."""
        if await (record := self._records / image_id).exists():
            async with self._pulling[await record.read_text()]:
                await self._finish_pull(record)
        await self._delete(f"{OWNED}:{image_id}")
        if image := await self._inspect(f"{BORROWED}:{image_id}"):
            query = {"repo": BORROWED, "tag": image_id}
            await self._post("untagging", f"{_IMAGES}/{image['Id']}/untag", query, {})

    async def _finish_pull(self, record: trio.Path) -> None:
        """With the registry's tag left on it, the image would pass for the operator's."""
        if reference := await record.read_text():
            await self._delete(reference)
        await record.unlink()

    async def _inspect(self, name: str) -> Any:
        """Podman may match a digest in any repository, which would get round a pattern."""
        try:
            image = await self._api.inspect_image(name)
        except NotFound:
            return None
        is_other = "@" in name and qualified(name) not in (image["RepoDigests"] or ())
        return None if is_other else image

    async def _require(self, name: str) -> Any:
        if image := await self._inspect(name):
            return image
        raise BackendUnavailable("Podman ended its work without an image")

    async def _pin(self, image: Any, repository: str, image_id: str) -> PinnedImage:
        query = {"repo": repository, "tag": image_id}
        await self._post("tagging", f"{_IMAGES}/{image['Id']}/tag", query, {})
        return _pinned(image, f"{repository}:{image_id}")

    async def _delete(self, name: str) -> None:
        """Without `noprune`, Podman would also delete an untagged image that this was built on."""
        if image := await self._inspect(name):
            self._engine.forget_image(image["Id"])
            query = {"images": name, "noprune": "true"}
            answer = await self._api.call("DELETE", "images/remove", query=query)
            if answer.get("Errors"):
                raise BackendUnavailable(f"Podman refused: {answer['Errors'][0]}")

    async def _credentials(self) -> dict[str, str]:
        """All of them go in a request's headers, since a mirror may stand in for its registry."""
        if self._auth_file is None:
            return {}
        given = await trio.to_thread.run_sync(registry_auth.read_credentials, self._auth_file)
        logins = await trio.to_thread.run_sync(registry_auth.podman_logins)
        return {"X-Registry-Config": registry_auth.as_header(logins | given)}

    async def _post(
        self,
        work: str,
        path: str,
        query: Mapping[str, str],
        headers: Mapping[str, str],
        log: Log = lambda _: None,
        content: AsyncIterator[bytes] | None = None,
    ) -> None:
        """Pass on a call's progress. podman-py could not be cancelled in the middle of one."""
        transport = httpx.AsyncHTTPTransport(uds=str(await self._api.socket()))
        options: dict[str, Any] = {"params": query, "headers": headers, "content": content}
        try:
            async with (
                httpx.AsyncClient(transport=transport, timeout=None) as client,
                client.stream("POST", f"http://podman{path}", **options) as response,
            ):
                cause = await _read_progress(response.aiter_bytes(), log)
        except (httpx.HTTPError, ValueError) as error:
            raise BackendUnavailable(f"Podman broke off {work}: {type(error).__name__}") from None
        if cause or response.is_error:
            raise ImageUnusable(f"{work} failed: {cause or response.status_code}")


async def _read_progress(parts: AsyncIterator[bytes], log: Log) -> str:
    """Return the first error among Podman's lines of JSON, if there is any."""
    pending, cause = b"", ""
    async for part in parts:
        *lines, pending = (pending + part).split(b"\n")
        for line in filter(None, lines):
            report = json.loads(line)
            log(report.get("stream") or "")
            cause = cause or report.get("error") or report.get("message") or ""
    return cause.strip()


def _pinned(image: Any, tag: str) -> PinnedImage:
    return PinnedImage(tag, image["Digest"], image["Size"])


def _containerfile_in(context: IO[bytes]) -> str:
    context.seek(0)
    try:
        with tarfile.open(fileobj=context, mode="r|*") as archive:
            names = {member.name.removeprefix("./") for member in archive}
    except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
        raise ImageUnusable(f"the build context is not a whole tar file: {error}") from None
    for name in CONTAINERFILE_NAMES:
        if name in names:
            return name
    raise ImageUnusable("the build context has no Containerfile or Dockerfile at its top")


async def _parts(context: IO[bytes]) -> AsyncIterator[bytes]:
    context.seek(0)
    while part := await trio.to_thread.run_sync(context.read, 2**20):
        yield part
