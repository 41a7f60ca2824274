"""The backend. A sandbox is gone only when the API server, or the Pod itself, says so."""

import contextlib
import hashlib
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

import trio

from gateway_client.contract.errors import BackendUnavailable, ExecServiceError
from runtime.agent import helper
from runtime.backends.base import (
    Content,
    OutOfReach,
    ReadOnlyWriter,
    Resources,
    SandboxGone,
    SandboxSpec,
    WorkspaceLost,
)
from runtime.backends.bundle import agent_bundle, agent_version
from runtime.backends.faults import FaultLog, counting_faults
from runtime.backends.kubernetes import pod_spec, prerequisites
from runtime.backends.kubernetes.api import Api
from runtime.backends.kubernetes.exec_stream import ExecStream
from runtime.backends.kubernetes.images import ClusterImages
from runtime.backends.kubernetes.notices import Notices
from runtime.backends.kubernetes.pod_spec import pod_name
from runtime.backends.kubernetes.pod_state import PodState
from runtime.backends.kubernetes.pods import Pods
from runtime.backends.kubernetes.settings import KubernetesSettings, PodOptions
from runtime.backends.kubernetes.starts import PodStarts
from runtime.backends.kubernetes.tunnel import carry_connections
from runtime.concurrency.nurseries import background_nursery
from runtime.egress.policy import Egress
from runtime.egress.proxy import Proxy
from runtime.egress.settings import EgressSettings
from runtime.protocol.channel import Channel, ChannelClosed
from runtime.protocol.files import MoveReadOnly, WriteReadOnly

_ATTACH_SECONDS = 15
_WRITE_ATTEMPTS = 3
_TUNNEL_PAUSE_SECONDS = 0.5
# What one connection may take of the second container's memory, in buffers and beside them.
_CONNECTION_BYTES = 2 * 2**20
# The kubelet reports a container's end about a second late.
_REPORT_SECONDS = 3
# A probe Pod is idle, and must find room beside the users' Pods.
_PROBE_OPTIONS = PodOptions(cpu_request=0.01)
_PULL_RESOURCES = Resources(cpus=1, memory_bytes=0, processes=0, disk_bytes=0)


class KubernetesBackend:
    backend_type = "kubernetes"
    backend_id = "kubernetes"
    is_remote = True
    has_process_cgroup = False
    python: tuple[str, ...] = ("python3",)

    def __init__(
        self,
        settings: KubernetesSettings,
        classes: Mapping[str, PodOptions],
        instance_id: str,
        egress: EgressSettings,
        agent_image: str,
    ) -> None:
        """`agent_image` has `python3`, and provides the agent's interpreter for other images."""
        self._agent_image = agent_image
        self._settings = settings
        self._egress = egress
        self._classes = classes
        self._instance_id = instance_id
        self._api = Api(settings)
        self._has_access = False
        self._probes: set[str] = set()
        self._reopened: set[str] = set()
        self._notices: dict[str, Notices] = defaultdict(Notices)
        # By sandbox id: how often its container had ended when its agent was last reached.
        self._earlier_ends: dict[str, int] = {}
        self.pods = Pods(self._api, instance_id)
        self._starts = PodStarts(self._api, self.pods, settings)
        self.images = ClusterImages(self._pull)
        self.faults = FaultLog(self.backend_type)

    @property
    def floor_bytes(self) -> int:
        return self._settings.min_free_bytes

    @counting_faults
    async def check(self) -> dict[str, str | int]:
        if not self._has_access:
            await prerequisites.require_access(self._api, self._settings)
            self._has_access = True
        proxied = [
            pod_spec.pod_labels(each.over(self._settings.pods), self._instance_id, False)
            for each in (_PROBE_OPTIONS, *self._classes.values())
            if not self._egress.egress.is_direct
        ]
        quotas = await prerequisites.require_guards(self._api, self._settings, proxied)
        pods = self.pods.seen
        unscheduled = [(name, each.awaits_node) for name, each in pods.items() if each.awaits_node]
        facts: dict[str, str | int] = {"namespace": self._settings.namespace}
        facts |= {"pods": len(pods), "unscheduled": len(unscheduled), **quotas}
        for name, why in unscheduled[:1]:
            facts["waiting"] = summary = f"{name}: {why}"
            with trio.move_on_after(1):
                facts["waiting"] = await self.pods.with_events(name, summary)
        return facts

    def require_room(self) -> None:
        """The daemon cannot see a node's disk. The kubelet evicts warm Pods from a full one."""

    async def fingerprint(self, image: str) -> str:
        """The cluster does not say what a tag stands for, so a moved tag is not seen."""
        settings = self._settings.model_dump_json(exclude={"accept_unenforced_limits"})
        inputs = f"{image} {self._agent_image} {settings} {self._classes!r} {agent_version()}"
        return hashlib.sha256(inputs.encode()).hexdigest()

    @counting_faults
    async def start(self, spec: SandboxSpec) -> str:
        if spec.resource_class is None:
            self._probes.add(spec.sandbox_id)
        options = self._options(spec)
        pod = pod_spec.pod_spec(spec, options, self._settings, self._instance_id, self._agent_image)
        state = await self._starts.start(pod)
        if state.start_fault or not state.is_running:
            raise await self._starts.error(pod, state, self._agent_image)
        return self._reference(spec.sandbox_id)

    @counting_faults
    async def reopen(self, spec: SandboxSpec, to_collect: bool = False) -> str:
        """The kubelet restarts the container, maybe late. To collect, the second one stands in."""
        name = pod_name(spec.sandbox_id)
        state = await self.pods.fetch(name)
        if state.loss:
            raise WorkspaceLost(await self.pods.with_events(name, state.loss))
        await self.kill(spec.sandbox_id)
        if to_collect:
            self._reopened.add(spec.sandbox_id)
        elif not state.can_restart:
            raise BackendUnavailable(state.eviction or "its Pod is from an earlier release")
        elif renewed := await self._run_helper(name, "renew"):
            await renewed.aclose()
        else:
            raise BackendUnavailable("its container does not end")
        return self._reference(spec.sandbox_id)

    @counting_faults
    async def attach(self, sandbox_id: str) -> trio.abc.Stream:
        name, earlier = pod_name(sandbox_id), self._earlier_ends.get(sandbox_id, 0)
        program = "volumes" if sandbox_id in self._reopened else "relay"
        with trio.move_on_after(_ATTACH_SECONDS):
            try:
                if stream := await self._run_helper(name, program, self._notices[sandbox_id]):
                    if seen := self.pods.seen.get(name):
                        self._earlier_ends[sandbox_id] = seen.agent_ends
                    return stream
            except OutOfReach:
                if not (state := await self.pods.fetch(name)).loss:
                    raise
            else:
                state = await self.pods.until(
                    name, lambda pod: pod.loss or pod.agent_ends > earlier, _REPORT_SECONDS
                )
            cause = state.loss or (state.agent_ends > earlier and state.agent_end)
            raise SandboxGone(await self.pods.with_events(name, cause or "its agent has ended"))
        raise OutOfReach(f"the Pod {name} could not be reached within {_ATTACH_SECONDS} s")

    async def serve_egress(
        self, sandbox_id: str, egress: Callable[[], Egress], on_refusal: Callable[[str], None]
    ) -> None:
        """The stream for it is opened when a connection waits, so an idle Pod has none."""
        proxy, notices = Proxy(self._egress, egress, on_refusal), self._notices[sandbox_id]
        affordable = self._settings.helper_memory // _CONNECTION_BYTES
        at_once = min(self._egress.egress_max_connections, affordable)
        while True:
            await notices.wants_tunnel.wait()
            with contextlib.suppress(OutOfReach):
                if stream := await self._run_helper(pod_name(sandbox_id), "tunnel"):
                    await carry_connections(stream, proxy, at_once)
            notices.wants_tunnel = trio.Event()
            await trio.sleep(_TUNNEL_PAUSE_SECONDS)

    async def until_evicted(self, sandbox_id: str) -> str:
        """The Pod says so itself, since a node that shuts down deletes no Pod."""
        notices, state = self._notices[sandbox_id], PodState()
        await notices.must_end.wait()
        if notices.is_over_disk:
            return "its files took far more than its disk quota"
        with contextlib.suppress(OutOfReach):
            state = await self.pods.fetch(pod_name(sandbox_id))
        if state.loss:
            await trio.sleep_forever()
        return state.eviction or "its node is ending its Pod"

    @contextlib.asynccontextmanager
    async def writing_read_only(self, sandbox_id: str) -> AsyncIterator[ReadOnlyWriter]:
        """Over a stream of its own, so that the agent has no part in it."""
        opening = trio.Lock()
        channel: Channel | None = None

        async def open_channel() -> Channel:
            nonlocal channel
            async with opening:
                if channel is None or channel.closed.is_set():
                    stream = await self._run_helper(pod_name(sandbox_id), "volumes")
                    assert stream
                    channel = Channel(stream)
                    nursery.start_soon(channel.run)
                    await channel.greet()
                return channel

        async def retrying(attempt: Callable[[Channel], Awaitable[object]]) -> None:
            for _ in range(_WRITE_ATTEMPTS):
                with contextlib.suppress(ChannelClosed):
                    await attempt(await open_channel())
                    return
            raise OutOfReach("the stream for the read-only inputs keeps breaking")

        async def write(path: str, content: Content, mode: int) -> None:
            async def attempt(opened: Channel) -> None:
                with opened.open(WriteReadOnly(path=path, mode=mode)) as stream:
                    await content(stream.send)
                    await stream.finish()

            await retrying(attempt)

        async def move(path: str, target: str | None) -> None:
            await retrying(lambda opened: opened.call(MoveReadOnly(path=path, target=target)))

        async with background_nursery() as nursery:
            try:
                yield ReadOnlyWriter(write, move)
            except ExecServiceError:
                # The caller's next command must not find a temporary file.
                if channel:
                    await channel.wait_for_cancelled()
                raise

    @counting_faults
    async def kill(self, sandbox_id: str) -> None:
        name = pod_name(sandbox_id)
        if (state := await self.pods.fetch(name)).loss:
            return
        if stream := await self._run_helper(name, "end"):
            await stream.aclose()
            return
        command = pod_spec.sandbox_command(pod_spec.KILL_USER_CODE, state.has_own_interpreter)
        await self._ask(name, pod_spec.SANDBOX, command)

    @counting_faults
    async def was_used(self, sandbox_id: str) -> bool:
        name = pod_name(sandbox_id)
        state = await self.pods.fetch(name)
        if state.loss or not state.has_helper:
            return False
        answer = None
        if state.is_running:
            ask = pod_spec.sandbox_command(pod_spec.HAS_JOURNAL_ENTRIES, state.has_own_interpreter)
            answer = await self._ask(name, pod_spec.SANDBOX, ask)
        if answer is None:
            answer = await self._ask(name, pod_spec.HELPER, pod_spec.HAS_OUTPUTS)
        if answer is None:
            raise OutOfReach(f"the Pod {name} did not say whether it holds files")
        return answer

    @counting_faults
    async def remove(self, sandbox_id: str) -> None:
        self._reopened.discard(sandbox_id)
        self._probes.discard(sandbox_id)
        self._earlier_ends.pop(sandbox_id, None)
        name = pod_name(sandbox_id)
        # Not every kubelet shortens a grace period that has begun.
        if self._notices.pop(sandbox_id, Notices()).must_end.is_set():
            with contextlib.suppress(OutOfReach):
                await self._ask(name, pod_spec.HELPER, pod_spec.RELEASE)
        path = f"{self._api.namespace}/pods/{name}?gracePeriodSeconds=1"
        await self._api.call_if_there("DELETE", path)

    @counting_faults
    async def list_sandboxes(self) -> set[str]:
        pods, _ = await self.pods.list_all()
        found = {each.sandbox_id for each in pods.values() if not each.is_deleted}
        # A probe sandbox has no row, and would be taken for an orphan.
        return {each for each in found - self._probes if each}

    def _options(self, spec: SandboxSpec) -> PodOptions:
        own = self._classes.get(spec.resource_class or "", _PROBE_OPTIONS)
        options = own.over(self._settings.pods)
        if spec.oci_runtime and not own.runtime_class_name:
            return options.model_copy(update={"runtime_class_name": spec.oci_runtime})
        return options

    async def _pull(self, reference: str) -> str:
        spec = SandboxSpec(f"probe_{secrets.token_hex(8)}", reference, _PULL_RESOURCES)
        pod = pod_spec.pull_pod_spec(spec, self._options(spec), self._settings, self._instance_id)
        self._probes.add(spec.sandbox_id)
        try:
            state = await self._starts.start(pod)
            if not state.image_id:
                raise await self._starts.error(pod, state, self._agent_image)
            return state.image_id
        finally:
            # What cannot be removed now is an orphan, which cleanup finds.
            with trio.CancelScope(shield=True), contextlib.suppress(OutOfReach):
                await self.remove(spec.sandbox_id)

    async def _run_helper(
        self, name: str, program: str, notices: Notices | None = None
    ) -> ExecStream | None:
        """Start a program in the second container. Return None if its first byte is NO."""
        bundle = agent_bundle()
        command = pod_spec.helper_command(program, len(bundle))
        async with contextlib.AsyncExitStack() as stack:
            stream = await self._api.exec(name, pod_spec.HELPER, command)
            stack.push_async_callback(stream.aclose)
            if notices:
                stream.filter_stderr = notices.read
            answer = None
            with contextlib.suppress(trio.BrokenResourceError):
                await stream.send_all(bundle)
                answer = await stream.receive_some(1)
            if answer == helper.YES:
                stack.pop_all()
                return stream
            if answer == helper.NO:
                return None
            if answer == helper.NOT_YET:
                raise OutOfReach(
                    f"the container of the Pod {name} has not started yet. If it keeps dying, the"
                    " kubelet waits up to five minutes to restart it"
                )
            raise OutOfReach(f"the stream to the Pod {name} ended at once. {stream.stderr_tail}")

    async def _ask(self, name: str, container: str, command: list[str]) -> bool | None:
        """None if the command printed neither 1 nor 0."""
        async with await self._api.exec(name, container, command) as stream:
            with contextlib.suppress(trio.BrokenResourceError):
                return {b"1": True, b"0": False}.get(await stream.receive_some(1))
        return None

    def _reference(self, sandbox_id: str) -> str:
        return f"{self._settings.namespace}/{pod_name(sandbox_id)}"
