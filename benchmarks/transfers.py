"""Inputs and artifacts, beside boto3 moving and hashing the same bytes."""

import hashlib
import os
import random
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks import peers
from benchmarks.creation import come_to_rest
from benchmarks.timing import interleave, meets, meets_ratio, print_times
from gateway_client import ComputeClient, Environment, InputObject
from tests.harness.daemon import Daemon, memory_of, reset_peak_memory
from tests.harness.minio import Minio

_GIB = 2**30
_ROUNDS = 5


def _store_large(service: Daemon, minio: Minio) -> InputObject:
    block = random.Random(0).randbytes(2**24)
    with (service.folder / "large").open("w+b") as file:
        file.writelines([block] * (_GIB // len(block)))
        file.seek(0)
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        file.seek(0)
        minio.s3.put_object(Bucket=minio.bucket, Key="large", Body=file)
    return InputObject(
        object_key="large", sha256=sha256, size_bytes=_GIB, mount_path="/workspace/in"
    )


async def transfers(service: Daemon, minio: Minio) -> AsyncIterator[bool]:
    large, made = _store_large(service, minio), list[Environment]()
    with ThreadPoolExecutor(4) as pool:
        small = list(
            pool.map(lambda n: minio.put(f"/workspace/{n}", os.urandom(4096)), range(1000))
        )
    options = {
        "client": minio.boto3_options,
        "bucket": minio.bucket,
        "folder": str(service.folder),
        "small_keys": [each.object_key for each in small],
    }
    async with ComputeClient(service.url, service.secret, service.admin_token) as client:

        async def create(inputs: list[InputObject]) -> None:
            owner = {"user_id": "bench", "thread_id": "t"}
            made.append(await client.create_environment(input_objects=inputs, **owner))

        async def artifact() -> float:
            await create([large])
            await client.execute_command(made[0], "mv in out; sync")
            started = time.perf_counter()
            [stored] = (await client.destroy_environment(made.pop())).artifacts
            elapsed = time.perf_counter() - started
            assert stored.sha256 == large.sha256
            minio.s3.delete_object(Bucket=minio.bucket, Key=stored.object_key)
            return elapsed * 1000

        async def rest() -> None:
            await boto3("rest")()
            await come_to_rest(client, made)
            os.sync()

        reset_peak_memory(pid := service.process.pid)
        idle = memory_of(pid)
        with peers.worker("transfers", options, service.folder / "boto3.log") as boto3:
            for title, ours, theirs, target in (
                ("An input of 1 GiB", lambda: create([large]), "download", 1 / 0.7),
                ("An artifact of 1 GiB", artifact, "upload", 1 / 0.7),
                ("1,000 inputs of 4 KiB", lambda: create(small), "small files", 1),
            ):
                contenders = {"ours": ours, "boto3 and SHA-256": boto3(theirs)}
                # A virtual machine may hand idle memory back to its host. Whoever first fills it
                # again then pays seconds for it, so that round does not count.
                times = await interleave(contenders, _ROUNDS, rest, warm_up_rounds=1)
                print_times(title, times)
                yield meets_ratio(times, *contenders, target)
            await rest()
        yield meets("The rise of the daemon's peak memory, MB", (memory_of(pid) - idle) / 1e6, 150)
