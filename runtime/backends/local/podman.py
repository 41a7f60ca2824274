"""Podman, rootful or rootless, through its API socket."""

import contextlib
import json
import os
import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gateway_client.contract.errors import BackendUnavailable
from runtime.agent import places
from runtime.backends.base import ImageMissing, SandboxSpec
from runtime.backends.local import podman_spec, root_layer, seccomp_profile, security_modules
from runtime.backends.local.engine import Image
from runtime.backends.local.folder import SandboxFolder
from runtime.backends.local.oci_runtimes import OciRuntimes, require_usual_default
from runtime.backends.local.podman_api import NotFound, PodmanApi
from runtime.backends.local.podman_service import PrivatePodmanService, podman_command
from runtime.backends.local.shared_files import SharedFiles
from runtime.backends.local.trees import delete_tree
from runtime.backends.local.workspace_exports import WorkspaceExports

_NO_IMAGE = (
    "Podman has no image {}; build it from runtime/python (scripts/build-image does), pull it,"
    " or change the config's images"
)


class PodmanEngine:
    python: tuple[str, ...] = places.PYTHON_COMMAND

    def __init__(
        self,
        service: Path | PrivatePodmanService,
        instance_id: str,
        default_image: str,
        cache: Path,
        allows_user_namespaces: bool = False,
    ) -> None:
        """`cache` is a folder of the engine's own, beside that of the instance's sandboxes."""
        self.api = PodmanApi(service)
        self._runtimes = OciRuntimes(service)
        self._instance_id = instance_id
        self._default_image = default_image
        self._allows_user_namespaces = allows_user_namespaces
        self._host: dict[str, Any] | None = None
        self._prepared: set[tuple[str, bool]] = set()
        # By name. The name that pins a registered image never refers to another.
        self._pinned: dict[str, Image] = {}
        self._layers = root_layer.LayerMaker(allows_user_namespaces)
        self._seccomp_profiles = cache / "seccomp"
        self._shared = SharedFiles(cache / "interpreters", cache.with_name(instance_id))
        self._exports = WorkspaceExports(self.api, self._shared, cache / "workspaces", instance_id)

    async def check(self) -> None:
        # Podman is at work then, and answers nothing else about images.
        if not self.api.copying.locked():
            await self._checked_host()
            await self.image_id(self._default_image)

    async def prepare_images(self, images: Sequence[str]) -> None:
        # A health check, or the start that needs the image, reports the fault.
        with contextlib.suppress(BackendUnavailable, OSError):
            await self._shared.interpreter()
            for image in images:
                with contextlib.suppress(NotFound):
                    await self.prepare(await self.image_id(image), is_root=False)

    async def prepare(self, image_id: str, is_root: bool) -> None:
        with contextlib.suppress(NotFound):
            await self._copy_if_rootless(image_id, is_root)
            await self._exports.archive_of(image_id)

    async def image_id(self, image: str) -> str:
        if found := await self._inspect_image(image):
            return found.id
        raise NotFound(_NO_IMAGE.format(image))

    async def find_image(self, image: str) -> Image | None:
        found = self._pinned.get(image) or await self._inspect_image(image)
        if found and image.partition(":")[0] in (podman_spec.OWNED, podman_spec.BORROWED):
            self._pinned[image] = found
        return found

    async def _inspect_image(self, image: str) -> Image | None:
        try:
            described = await self.api.inspect_image(image)
        except NotFound:
            return None
        return Image(described["Id"], described.get("Config", {}))

    def forget_image(self, image_id: str) -> None:
        """Have an image that is being deleted prepared again, if it comes back."""
        self._prepared -= {(image_id, False), (image_id, True)}
        self._pinned = {name: each for name, each in self._pinned.items() if each.id != image_id}
        self._exports.forget(image_id)

    async def launch(
        self, spec: SandboxSpec, folder: SandboxFolder, image: Image | None, to_collect: bool
    ) -> tuple[str, int]:
        try:
            return await self._launch(spec, folder, image, to_collect)
        except NotFound:
            if not self._pinned.pop(spec.image, None):
                raise
        # The operator has deleted it with Podman's own commands.
        return await self._launch(spec, folder, await self.find_image(spec.image), to_collect)

    async def _launch(
        self, spec: SandboxSpec, folder: SandboxFolder, image: Image | None, to_collect: bool
    ) -> tuple[str, int]:
        if not (image or to_collect):
            raise ImageMissing(_NO_IMAGE.format(spec.image))
        # By its id, so that a tag that moves meanwhile cannot give it another image's settings.
        spec = replace(spec, image=image.id if image else await self.image_id(self._default_image))
        await self._copy_if_rootless(spec.image, spec.is_root)
        folder.link_interpreter(await self._shared.interpreter())
        is_new = not (to_collect or folder.has_image_settings)
        if image and is_new:
            folder.save_image_settings(image.config, await self._exports.archive_of(image.id))
        host = await self._checked_host()
        body = podman_spec.container_spec(
            spec, folder, self._instance_id, _id_count(host), self._allows_user_namespaces
        )
        own_profile = host["security"].get("seccompProfilePath", "")
        if profile := seccomp_profile.without_x32(own_profile, self._seccomp_profiles):
            body["seccomp_profile_path"] = str(profile)
        if security_modules.stacks_apparmor_profiles(host) and not spec.is_root:
            body["apparmor_profile"] = "unconfined"
        if not spec.is_root or to_collect:
            return await self._start(spec, body, folder)
        container_id, pid = await self._start(spec, body, folder)
        await self._layers.make_writable(pid)
        if is_new:
            folder.note_layer_made()
        return container_id, pid

    async def _start(
        self, spec: SandboxSpec, body: dict[str, object], folder: SandboxFolder
    ) -> tuple[str, int]:
        if spec.oci_runtime:
            runtime = await self._runtimes.find(spec.oci_runtime)
            container_id, pid = await runtime.start(spec, body, folder)
        else:
            container_id, pid = await self.api.start_container(body)
        if not pid:
            raise BackendUnavailable(f"the container ended at once: {folder.log_tail()}")
        return container_id, pid

    async def delete_folder(self, path: Path) -> None:
        """Only in Podman's user namespace can its user delete the files of subordinate ids."""
        try:
            await delete_tree(path)
        except OSError:
            if os.geteuid() == 0:
                raise
            await delete_tree(path, through=[*podman_command(), "unshare"])

    async def discard(self, sandbox_id: str) -> None:
        name = podman_spec.container_name(sandbox_id)
        with contextlib.suppress(NotFound):
            await self.api.call("DELETE", f"containers/{name}", query={"force": "true"})

    async def list_sandboxes(self) -> set[str]:
        ours = json.dumps({"label": [f"{podman_spec.INSTANCE_LABEL}={self._instance_id}"]})
        containers = await self.api.call(
            "GET", "containers/json", query={"all": "1", "filters": ours}
        )
        found = {container["Labels"][podman_spec.SANDBOX_LABEL] for container in containers}
        return found - self._exports.being_read

    async def _checked_host(self) -> dict[str, Any]:
        """What `podman info` says of the host."""
        if self._host is None:
            host = (await self.api.call("GET", "info"))["host"]
            if host["security"]["rootless"] != (os.geteuid() != 0):
                raise BackendUnavailable(
                    "Podman and the daemon run as different users;"
                    " set local.podman_socket to the socket of the daemon's own user"
                )
            require_usual_default(host)
            self._host = host
        return self._host

    async def _copy_if_rootless(self, image_id: str, is_root: bool) -> None:
        """Rootless Podman copies an image, to change its owners, for the first container on it."""
        host = await self._checked_host()
        if host["security"]["rootless"] and (image_id, is_root) not in self._prepared:
            async with self.api.copying:
                if (image_id, is_root) not in self._prepared:
                    sandbox_id = f"image_{secrets.token_hex(8)}"
                    body = podman_spec.idle_spec(sandbox_id, image_id, self._instance_id)
                    body |= podman_spec.user_namespace(is_root, None, _id_count(host))
                    # If this is abandoned, the container is an orphan, which cleanup finds.
                    await self.api.create_container(body, may_abandon=True)
                    self._prepared.add((image_id, is_root))
                    await self.discard(sandbox_id)


def _id_count(host: dict[str, Any]) -> int:
    """How many ids a root image gets. Rootless Podman has only its user's subordinate ones."""
    maps = [each for each in host.get("idMappings", {}).values() if each]
    return min([root_layer.ID_COUNT, *(sum(extent["size"] for extent in each) for each in maps)])
