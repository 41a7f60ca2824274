"""Runs in the peers' environment. For each name on stdin it does that once, and prints the time.

Only the call itself is timed, so the pipe to the benchmark costs a peer nothing.
"""

import asyncio
import contextlib
import hashlib
import json
import os
import shutil
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

Work = dict[str, Callable[[], Awaitable[object]]]

_COMMAND = ["bash", "-c", "echo hi"]
_TEXT = "0123456789abcde\n" * 256


@contextlib.asynccontextmanager
async def sandboxes(image: str, socket: str) -> AsyncIterator[Work]:
    from llm_sandbox import SandboxSession
    from llm_sandbox.pool import PoolConfig, create_pool_manager
    from podman import PodmanClient
    from swerex.deployment.docker import DockerDeployment
    from swerex.runtime.abstract import Command, ReadFileRequest, WriteFileRequest

    def new_rex(port: int) -> DockerDeployment:
        on_loopback = {"port": port, "docker_args": ["--network", "host", "--stop-signal", "9"]}
        return DockerDeployment(
            image=image, pull="never", container_runtime="podman", **on_loopback
        )

    llm: dict[str, Any] = {
        "client": PodmanClient(base_url=f"unix://{socket}"),
        "backend": "podman",
        "image": image,
        "skip_environment_setup": True,
        "keep_template": True,
        # Like ours, it has no network device to set up.
        "runtime_configs": {"network_mode": "none", "stop_signal": 9},
    }
    rex, opened = new_rex(8000), []

    async def rex_command() -> None:
        assert (await rex.runtime.execute(Command(command=_COMMAND))).stdout == "hi\n"

    async def rex_write() -> None:
        await rex.runtime.write_file(WriteFileRequest(path="/tmp/f", content=_TEXT))

    async def rex_read() -> None:
        assert (await rex.runtime.read_file(ReadFileRequest(path="/tmp/f"))).content == _TEXT

    def llm_command(session: Any) -> None:
        assert session.execute_command("bash -c 'echo hi'").stdout == "hi\n"

    def llm_create(**options: Any) -> Callable[[], Awaitable[None]]:
        async def create() -> None:
            opened.append(session := SandboxSession(**options))
            session.open()
            llm_command(session)

        return create

    async def llm_burst() -> None:
        def create(_: int) -> None:
            own = llm | {"client": PodmanClient(base_url=f"unix://{socket}")}
            opened.append(session := SandboxSession(**own))
            session.open()
            llm_command(session)

        with ThreadPoolExecutor(50) as threads:
            list(threads.map(create, range(50)))

    async def llm_command_in_open_session() -> None:
        llm_command(standing)

    async def rest() -> None:
        while opened:
            opened.pop().close()

    with contextlib.ExitStack() as stack:
        pool = create_pool_manager(config=PoolConfig(min_pool_size=1, max_pool_size=2), **llm)
        stack.callback(pool.close)
        standing = stack.enter_context(SandboxSession(**llm))
        await rex.start()
        try:
            await rex_write()
            yield {
                "SWE-ReX": rex_command,
                "SWE-ReX write": rex_write,
                "SWE-ReX read": rex_read,
                "llm-sandbox": llm_command_in_open_session,
                "llm-sandbox cold": llm_create(**llm),
                "llm-sandbox burst": llm_burst,
                "llm-sandbox pooled": llm_create(pool=pool),
                "rest": rest,
            }
        finally:
            await rest()
            await rex.stop()


@contextlib.asynccontextmanager
async def transfers(
    client: dict[str, str], bucket: str, folder: str, small_keys: list[str]
) -> AsyncIterator[Work]:
    import boto3

    s3, large = boto3.client("s3", **client), f"{folder}/large"
    fresh = f"{folder}/fresh"

    def digest(path: str) -> None:
        with open(path, "rb") as file:
            hashlib.file_digest(file, "sha256")

    async def download() -> None:
        s3.download_file(bucket, "large", f"{fresh}/large")
        digest(f"{fresh}/large")

    async def upload() -> None:
        digest(large)
        s3.upload_file(large, bucket, "large-again")

    def fetch(key: str) -> None:
        content = s3.get_object(Bucket=bucket, Key=key)["Body"].read()
        hashlib.sha256(content)
        with open(f"{fresh}/{os.path.basename(key)}", "wb") as file:
            file.write(content)

    async def fetch_all() -> None:
        with ThreadPoolExecutor(10) as pool:
            list(pool.map(fetch, small_keys))

    async def rest() -> None:
        """Replacing a file costs more than making one, and a sandbox starts empty."""
        shutil.rmtree(fresh, ignore_errors=True)
        os.mkdir(fresh)
        s3.delete_object(Bucket=bucket, Key="large-again")

    yield {"rest": rest, "download": download, "upload": upload, "small files": fetch_all}


@contextlib.asynccontextmanager
async def uploads(client: dict[str, str], bucket: str, folder: str) -> AsyncIterator[Work]:
    import boto3
    from botocore.config import Config

    s3 = boto3.client("s3", **client, config=Config(max_pool_connections=16))

    async def store_all() -> None:
        def store(name: str) -> None:
            with open(f"{folder}/{name}", "rb") as file:
                s3.put_object(Bucket=bucket, Key=f"{prefix}/{name}", Body=file.read())

        prefix = f"boto3/{time.time_ns()}"
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(store, os.listdir(folder)))

    yield {"store": store_all}


@contextlib.asynccontextmanager
async def e2b_sdk() -> AsyncIterator[Work]:
    """In the environment of E2B's newest SDK, with its variables set."""
    from e2b import AsyncSandbox, Sandbox

    async def blocking() -> None:
        assert sandbox.commands.run("echo hi").stdout == "hi\n"

    async def awaited() -> None:
        assert (await same.commands.run("echo hi")).stdout == "hi\n"

    with Sandbox.create() as sandbox:
        same = await AsyncSandbox.connect(sandbox.sandbox_id)
        yield {"Sandbox": blocking, "AsyncSandbox": awaited}


async def serve() -> None:
    # The libraries log to stdout.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    async with globals()[sys.argv[1]](**json.loads(sys.stdin.readline())) as work:
        print("ready", file=answers)
        for name in sys.stdin:
            started = time.perf_counter()
            await work[name.strip()]()
            print((time.perf_counter() - started) * 1000, file=answers)


asyncio.run(serve())
