"""Searching a large tree and a deep one, and storing many small files."""

import os
import time
from collections.abc import AsyncIterator

from benchmarks import peers
from benchmarks.timing import Contender, interleave, meets_ratio, print_times
from gateway_client import ComputeClient
from tests.harness.daemon import Daemon
from tests.harness.minio import Minio

_SOURCE_FILES, _SMALL_FILES = 50_000, 10_000
# Each file is a random stretch of Python's own library, of 8 KB on average.
_SOURCES = f"""
import glob, os, random
library = glob.glob(os.path.dirname(os.__file__) + "/*.py")
text = b"".join(open(each, "rb").read() for each in library)
text, dice = text.decode("ascii", "ignore"), random.Random(0)
for number in range({_SOURCE_FILES}):
    os.makedirs(folder := f"/tmp/src/{{number % 50}}/{{number // 1000}}", exist_ok=True)
    start = dice.randrange(len(text))
    with open(f"{{folder}}/{{number}}.py", "w") as file:
        file.write(text[start : start + int(dice.expovariate(1 / 8000))])
        file.write("" if number % 1000 else "\\nfind_this_name()\\n")
"""
_DEEP = """
import os
for depth in (200, 2000):
    os.mkdir(f"/tmp/{depth}"), os.chdir(f"/tmp/{depth}")
    for _ in range(depth):
        open("f.py", "w").close(), os.mkdir("d"), os.chdir("d")
    open("last.txt", "w").close()
"""
_SMALL = f"import os\nfor n in range({_SMALL_FILES}): open(str(n), 'wb').write(os.urandom(1024))"


async def searches(service: Daemon) -> AsyncIterator[bool]:
    async with ComputeClient(service.url, service.secret) as client:
        env = await client.create_environment(user_id="bench", thread_id="t")
        for script in (_SOURCES, _DEEP):
            assert not (
                await client.execute_command(env, "python3 - && sync", stdin=script)
            ).exit_code

        async def ours() -> None:
            found = await client.grep_files(env, "find_this_name", path="/tmp/src")
            assert len(found.matches) == _SOURCE_FILES // 1000

        async def grep() -> None:
            found = await client.execute_command(env, "grep -rn find_this_name /tmp/src")
            assert found.stdout.count("\n") == _SOURCE_FILES // 1000

        def glob(depth: int) -> Contender:
            async def run() -> None:
                assert (await client.glob_files(env, "**/*.txt", path=f"/tmp/{depth}")).matches

            return run

        times = await interleave({"grep_files": ours, "grep -rn": grep}, 9, warm_up_rounds=1)
        print_times(f"Searching {_SOURCE_FILES} source files", times)
        yield meets_ratio(times, *times, 1)
        times = await interleave({f"{depth} deep": glob(depth) for depth in (2000, 200)}, 9)
        print_times("glob_files", times)
        yield meets_ratio(times, *times, 10)
        await client.destroy_environment(env, persist_outputs=False)


async def storing(service: Daemon, minio: Minio) -> bool:
    (folder := service.folder / "small").mkdir()
    for number in range(_SMALL_FILES):
        (folder / str(number)).write_bytes(os.urandom(1024))
    options = {"client": minio.boto3_options, "bucket": minio.bucket, "folder": str(folder)}
    async with ComputeClient(service.url, service.secret) as client:

        async def ours() -> float:
            env = await client.create_environment(user_id="bench", thread_id="t")
            await client.execute_command(env, "python3 -", stdin=_SMALL)
            started = time.perf_counter()
            assert len((await client.destroy_environment(env)).artifacts) == _SMALL_FILES
            return (time.perf_counter() - started) * 1000

        with peers.worker("uploads", options, service.folder / "boto3.log") as boto3:
            contenders = {"ours": ours, "boto3, 16 threads": boto3("store")}
            times = await interleave(contenders, 3, warm_up_rounds=0)
    print_times(f"Storing {_SMALL_FILES} files of 1 KiB", times)
    return meets_ratio(times, *times, 1)
