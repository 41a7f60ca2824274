import contextlib
import hashlib
import json
import struct
from collections import defaultdict
from dataclasses import dataclass, field

import trio
from trio.testing import memory_stream_pair

from gateway_client import errors
from runtime.backends.base import ImageMissing, SandboxGone, WorkspaceLost
from runtime.backends.faults import FaultLog
from runtime.backends.images import PinnedImage
from runtime.protocol import frames
from runtime.protocol.frames import Decoder, Frame
from supervisor.objects.store import copy
from supervisor.store.database import Transaction
from tests.harness.clock import virtual_clock

START_SECONDS, UPLOAD_SECONDS, REMOVE_SECONDS = 1, 2, 3
PULL_SECONDS = 10
CAPABILITIES = ["watch_activity", "pack_tree", "expect_freeze"]


@dataclass
class FakeSandbox:
    spec: object
    image_version: int
    files: dict = field(default_factory=dict)
    life: trio.CancelScope | None = None
    halted: trio.Event = field(default_factory=trio.Event)
    is_alive: bool = True
    busy_until: float = 0
    commands_started: int = 0
    frozen_since: object = None
    activity: trio.lowlevel.ParkingLot = field(default_factory=trio.lowlevel.ParkingLot)

    def die(self):
        self.is_alive, self.commands_started, self.frozen_since = False, 0, None
        if self.life:
            self.life.cancel()

    async def serve(self, stream):
        decoder, sending = Decoder(), trio.Lock()
        streamed = defaultdict(bytes)

        async def send(frame):
            async with sending:
                with contextlib.suppress(trio.BrokenResourceError):
                    await stream.send_all(frame.encode())

        async def watch_activity(request):
            sent = None
            while True:
                is_busy = trio.current_time() < self.busy_until
                if sent != (record := struct.pack(">ii", self.commands_started, is_busy)):
                    await send(Frame(frames.DATA, request.request_id, data=(sent := record)))
                    continue
                with trio.move_on_at(self.busy_until if is_busy else float("inf")):
                    await self.activity.park()

        async def answer(request):
            result, data = await self._do(request.data, **json.loads(request.json))
            if request.kind == frames.OPEN and data:
                await send(Frame(frames.DATA, request.request_id, data=data))
                data = b""
            await send(Frame(frames.RESULT, request.request_id, json.dumps(result).encode(), data))

        async with stream, trio.open_nursery() as nursery:
            self.life = nursery.cancel_scope
            while self.is_alive and (received := await stream.receive_some()):
                decoder.feed(received)
                for request in iter(decoder.next_frame, None):
                    if b'"watch_activity"' in request.json:
                        nursery.start_soon(watch_activity, request)
                    elif request.kind == frames.DATA:
                        streamed[request.request_id] += request.data
                    elif b'"unpack_tree"' in request.json:
                        streamed[request.request_id] = b""
                    elif request.kind == frames.CLOSE and request.request_id in streamed:
                        request.json = b'{"op": "unpack_tree"}'
                        request.data = streamed.pop(request.request_id)
                        nursery.start_soon(answer, request)
                    elif request.kind in (frames.REQUEST, frames.OPEN):
                        nursery.start_soon(answer, request)
            nursery.cancel_scope.cancel()

    def _busyness(self):
        return {"background_count": int(trio.current_time() < self.busy_until)}

    async def _do(self, data, op, **arguments):
        if op == "hello":
            return {"version": 1, "capabilities": CAPABILITIES}, b""
        await trio.sleep(0.01)
        if op in ("run", "start"):
            self.commands_started += 1
            self.activity.unpark_all()
        match op:
            case "configure":
                earlier = arguments.get("commands_started", 0)
                self.commands_started = max(self.commands_started, earlier)
                found = {"commands_started": self.commands_started, "is_pristine": not self.files}
                return found | self._busyness(), b""
            case "start":
                self.busy_until = trio.current_time() + float(arguments["command"])
                status = {"command_id": f"cmd_{0:016}", "command": "", "seconds": 0}
                status |= {"output_end": 0, "outcome": None}
                return {"status": status, "start": 0, "pieces": []}, b""
            case "describe_ending":
                status = {"command_id": arguments["command_id"], "command": "", "seconds": 0}
                return {"status": status | {"output_end": 0, "outcome": None}}, b""
            case "look_at":
                content = self.files[arguments["source"]]
                found = {"size": len(content), "inode": 1, "stamp": content.hex()}
                return found | {"is_being_written": False}, b""
            case "hash_file":
                content = self.files[arguments["source"]][: arguments["size"]]
                return {"sha256": hashlib.sha256(content).hexdigest()}, b""
            case "inspect":
                return {"is_pristine": not self.files}, b""
            case "halt":
                self.halted.set()
            case "write":
                self.files[arguments["path"]] = data
            case "run":
                is_probe = self.spec.sandbox_id.startswith("probe_")
                with trio.move_on_after(0 if is_probe else float(arguments["command"])):
                    await self.halted.wait()
                flags = ("truncated", "memory_ran_out", "cleared_background", "disk_full")
                ended = {"exit_code": 0, "ending": None, "stdout_size": 0}
                return ended | dict.fromkeys(flags, False), b""
            case "scan":
                entries = [
                    {"path": p, "source": p, "size": len(c), "kind": "file", "escaped": False}
                    for p, c in self.files.items()
                ]
                return {"entries": entries, "more": False}, b""
            case "pack_tree":
                tree = json.dumps({path: each.decode() for path, each in self.files.items()})
                return {"disk_bytes": len(tree), "has_changed": False}, tree.encode()
            case "unpack_tree":
                self.files = {path: each.encode() for path, each in json.loads(data).items()}
            case "read_chunk":
                return {}, self.files[arguments["source"]]
        return {}, b""


class FakeBackend:
    floor_bytes = 0
    is_remote = False

    def __init__(self, nursery, backend_id="local", backend_type="local"):
        self._nursery = nursery
        self.backend_id, self.backend_type = backend_id, backend_type
        self.faults = FaultLog(backend_type)
        self.sandboxes = {}
        self.image_version = 1
        self.missing_images = set()
        self.start_seconds = START_SECONDS
        self.start_times = []
        self.refuses_starts = self.is_down = False

    async def check(self):
        await trio.lowlevel.checkpoint()
        if self.is_down:
            raise errors.BackendUnavailable("injected")
        return {}

    def require_room(self):
        pass

    async def was_used(self, sandbox_id):
        await self.check()
        return sandbox_id in self.sandboxes and bool(self.sandboxes[sandbox_id].files)

    async def fingerprint(self, image):
        await self.check()
        return f"{image} {self.image_version}"

    async def start(self, spec):
        if spec.image in self.missing_images:
            raise ImageMissing("injected")
        self.start_times.append(trio.current_time())
        self.sandboxes[spec.sandbox_id] = FakeSandbox(spec, self.image_version)
        await trio.sleep(self.start_seconds)
        if self.refuses_starts:
            raise errors.BackendUnavailable("injected")
        return spec.sandbox_id

    async def reopen(self, spec, to_collect):
        await self.kill(spec.sandbox_id)
        await trio.sleep(START_SECONDS)
        if spec.sandbox_id not in self.sandboxes:
            raise WorkspaceLost
        self.sandboxes[spec.sandbox_id].is_alive = True
        return spec.sandbox_id

    async def attach(self, sandbox_id):
        await trio.lowlevel.checkpoint()
        sandbox = self.sandboxes.get(sandbox_id)
        if not sandbox or not sandbox.is_alive:
            raise SandboxGone("injected")
        ours, theirs = memory_stream_pair()
        self._nursery.start_soon(sandbox.serve, theirs)
        return ours

    def writing_read_only(self, sandbox_id):
        return contextlib.nullcontext()

    async def until_evicted(self, sandbox_id):
        await trio.sleep_forever()

    async def serve_egress(self, sandbox_id, egress, on_refusal):
        pass

    async def kill(self, sandbox_id):
        if sandbox := self.sandboxes.get(sandbox_id):
            sandbox.die()

    async def remove(self, sandbox_id):
        await trio.sleep(REMOVE_SECONDS)
        self.lose(sandbox_id)

    async def list_sandboxes(self):
        await self.check()
        return set(self.sandboxes)

    def lose(self, sandbox_id):
        if sandbox := self.sandboxes.pop(sandbox_id, None):
            sandbox.die()


class FreezingBackend(FakeBackend):
    def can_freeze(self, sandbox_id):
        return True

    async def freeze(self, sandbox_id):
        await trio.sleep(0.01)
        self.sandboxes[sandbox_id].frozen_since = virtual_clock()

    def thaw(self, sandbox_id):
        self.sandboxes[sandbox_id].frozen_since = None

    def frozen_since(self, sandbox_id):
        return getattr(self.sandboxes.get(sandbox_id), "frozen_since", None)


class FakeImages:
    def __init__(self):
        self.pulls, self.held = [], set()
        self.failure, self.output = None, ""

    async def pull(self, image_id, reference, log):
        self.pulls.append(reference)
        self.held.add(image_id)
        log("pulling\n")
        await trio.sleep(PULL_SECONDS)
        log(self.output)
        if self.failure:
            raise errors.ImageUnusable(self.failure)
        return PinnedImage(f"pinned:{image_id}", f"sha256:{reference}", 100)

    async def release(self, image_id):
        await trio.lowlevel.checkpoint()
        self.held.discard(image_id)


class FakeStore:
    def __init__(self):
        self.objects = {}
        self.is_down = self.refuses_artifacts = False
        self.upload_seconds = UPLOAD_SECONDS
        self.attempt_times = []

    async def download(self, key, sink):
        await sink(self.objects[key])

    async def upload(self, key, size, source):
        chunks = []

        async def sink(chunk):
            chunks.append(chunk)

        await copy(source, size, sink)
        if is_artifact := "/artifacts/" in key:
            self.attempt_times.append(trio.current_time())
            await trio.sleep(self.upload_seconds)
        if self.is_down or (is_artifact and self.refuses_artifacts):
            raise errors.ObjectStorageUnavailable("injected")
        self.objects[key] = b"".join(chunks)

    async def exists(self, key):
        await trio.lowlevel.checkpoint()
        if self.is_down:
            raise errors.ObjectStorageUnavailable("injected")
        return key in self.objects

    async def delete(self, key):
        self.objects.pop(key, None)

    async def sweep(self, prefix, now):
        await trio.lowlevel.checkpoint()


class InlineDatabase:
    """Real SQLite without threads, which a virtual clock would not wait for."""

    def __init__(self, connection):
        self._connection = connection
        self._turn = trio.StrictFIFOLock()
        self.is_down = False
        self.commit_seconds = 0

    async def write(self, work, *args, **kwargs):
        async with self._turn:
            if self.is_down:
                raise errors.DatabaseUnavailable("injected")
            with self._connection:
                result = work(Transaction(self._connection), *args, **kwargs)
            # As from a thread, the commit comes a moment before its caller hears of it.
            await trio.lowlevel.cancel_shielded_checkpoint()
            return result

    read = write

    def rows(self, sql, *values):
        return Transaction(self._connection).rows(sql, *values)
