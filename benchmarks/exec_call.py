"""What one short command in a Pod costs, beside one exec call through the kubernetes client."""

from kubernetes import client, config, stream

from benchmarks.timing import interleave, meets_ratio, print_times
from gateway_client import ComputeClient
from tests.harness.daemon import Daemon

_COMMAND = "echo hi"
_ROUNDS = 100


async def pod_command_latency(service: Daemon) -> bool:
    api = client.CoreV1Api(config.new_client_from_config())
    async with ComputeClient(service.url, service.secret) as compute, compute.job() as job:
        namespace, _, pod = str(job.created.resource_ref).partition("/")

        async def ours() -> None:
            assert (await compute.execute_command(job, _COMMAND)).stdout == "hi\n"

        async def exec_call() -> None:
            output = stream.stream(
                *(api.connect_get_namespaced_pod_exec, pod, namespace),
                container="sandbox",
                command=["bash", "-c", _COMMAND],
                stdout=True,
            )
            assert output == "hi\n"

        times = await interleave({"ComputeClient": ours, "exec call": exec_call}, _ROUNDS)
    print_times(f"`{_COMMAND}` in a Pod, {_ROUNDS} rounds", times)
    return meets_ratio(times, "ComputeClient", "exec call", 0.2)
