"""The local backend starts only a few sandboxes at once."""

import math
import os

import pytest
import trio
import trio.testing

from gateway_client.contract.errors import BackendUnavailable
from runtime.backends.base import Resources, SandboxSpec
from runtime.backends.local.backend import LocalBackend
from runtime.backends.local.engine import Image
from runtime.backends.local.settings import LocalSettings

RESOURCES = Resources(1, 2**29, 256, 2**30)
SLOTS = len(os.sched_getaffinity(0)) + 1


class StalledEngine:
    """Its launches, and the preparation of the image `large`, wait until the test ends."""

    python = ("python3",)

    def __init__(self):
        self.may_end, self.launches = trio.Event(), []
        self.arrive, self.arrivals = trio.open_memory_channel(math.inf)

    async def find_image(self, image):
        return Image(image, {})

    async def prepare(self, image_id, is_root):
        self.arrive.send_nowait(image_id)
        if image_id == "large":
            await self.may_end.wait()

    async def launch(self, spec, folder, image, to_collect):
        self.launches.append(image.id)
        await self.may_end.wait()
        raise BackendUnavailable("the test has ended")


async def test_starts_wait_for_a_slot_and_an_image_being_prepared_holds_none(monkeypatch, tmp_path):
    async def start(name, image):
        with pytest.raises(BackendUnavailable, match="the test has ended"):
            # With a base, making its folder needs no slot.
            await backend.start(SandboxSpec(name, image, RESOURCES, base_id="base"))

    engine = StalledEngine()
    monkeypatch.setattr(LocalBackend, "_create", lambda *_: None)
    settings = LocalSettings(runtime_root=tmp_path, min_free_bytes="64Mi")
    backend = LocalBackend(settings, "test", engine)
    async with trio.open_nursery() as nursery:
        for image in ("large", "small"):
            for number in range(SLOTS + 1):
                nursery.start_soon(start, f"{image}{number}", image)
                await engine.arrivals.receive()
        await trio.testing.wait_all_tasks_blocked()
        launches = list(engine.launches)
        engine.may_end.set()
    assert launches == ["small"] * SLOTS
