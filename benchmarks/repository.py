"""A Gateway's turn that changes one file of a git repository, beside `tar` and one upload."""

import random
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.timing import interleave, meets_ratio, print_times
from gateway_client.client.environ import objects_from
from gateway_client.gateway import Gateway
from tests.harness.billing import prices
from tests.harness.daemon import Daemon
from tests.harness.minio import Minio

_FILES = 5000
# With git's compressed copy of them, the repository is 100 MB.
_FILE_BYTES = 12_700
_ROUNDS = 5
_TAR = "tar of it all, and one upload"
_UNTAR = "one download, and tar to unpack it"


def make_repository(folder: Path) -> None:
    rng = random.Random(0)
    for number in range(_FILES):
        file = folder / f"{number % 100}/{number}.txt"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(rng.randbytes(_FILE_BYTES // 2).hex())
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org", "-c", "gc.auto=0"]
    for step in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "first"], ["gc", "-q"]):
        subprocess.run([*git, *step], cwd=folder, check=True)


async def repository_turn(service: Daemon, minio: Minio, is_kept: bool) -> bool:
    objects = objects_from(minio.variables())
    with tempfile.TemporaryDirectory() as scratch:
        folder, packed = Path(scratch), Path(scratch, "repository.tar")
        make_repository(folder / "repository")
        (folder / "pricing.json").write_text(prices().model_dump_json())
        own = {"GATEWAY_DATA_DIR": scratch, "GATEWAY_PRICING_FILE": f"{scratch}/pricing.json"}
        gateway = Gateway.from_env(minio.variables() | service.client_variables | own)
        starts: list[float] = []

        async def tar() -> None:
            subprocess.run(["tar", "cf", packed, "repository"], cwd=folder, check=True)
            with packed.open("rb") as file:
                objects.put("tmp/repository.tar", file)

        async def untar() -> float:
            with tempfile.TemporaryDirectory(dir=folder) as target:
                started = time.perf_counter()
                with packed.open("wb") as file:
                    file.writelines(objects.read("tmp/repository.tar"))
                subprocess.run(["tar", "xf", packed], cwd=target, check=True)
                return (time.perf_counter() - started) * 1000

        async def kept_turn() -> None:
            async with gateway.turn("ada", "t1", keep_seconds=600) as turn:
                assert (await turn.execute("date +%N >> repository/0/0.txt")).exit_code == 0
            assert not turn.result.problems

        async def git_status() -> float:
            async with gateway.turn("ada", "t1", keep_seconds=600) as turn:
                status = partial(turn.execute, "git -C repository --no-optional-locks status")
                assert (await status()).exit_code == 0
                started = time.perf_counter()
                await status()
                return (time.perf_counter() - started) * 1000

        async def turn_that(command: str, archives: int) -> float:
            """Return the time of its end. That of its start is added to `starts`."""
            started = time.perf_counter()
            async with gateway.turn("ada", "t1") as turn:
                await turn.environment()
                starts.append((time.perf_counter() - started) * 1000)
                assert (await turn.execute(f"cd repository && {command}")).exit_code == 0
                started = time.perf_counter()
            result = turn.result
            assert result.ended and not result.problems
            assert (len(result.files), len(result.ended.archives)) == (1, archives)
            return (time.perf_counter() - started) * 1000

        await tar()
        size = packed.stat().st_size
        async with gateway.lifespan():
            await gateway.billing.change_plan("ada", "max")
            async with gateway.turn("ada", "t1") as first:
                await first.compute.upload_file(await first.environment(), "/tmp/r.tar", packed)
                assert (await first.execute("tar xf /tmp/r.tar")).exit_code == 0
            edit = "date +%N >> 0/0.txt"
            ends = {
                "its end": lambda: turn_that(edit, 0),
                "its end, if .git has changed too": lambda: turn_that(
                    f"{edit}; touch .git/HEAD", 1
                ),
            }
            if is_kept:
                # The index is from another machine, and would have git read every file.
                async with gateway.turn("ada", "t1", keep_seconds=600) as turn:
                    await turn.execute("sleep 2; git -C repository status")
                times = await interleave({"the turn": kept_turn, "git status": git_status}, 9)
                print_times(
                    f"A turn that edits one of {_FILES} files, in a kept environment", times
                )
                return meets_ratio(times, *times, 5)
            contenders = {**ends, _TAR: tar, _UNTAR: untar}
            times = await interleave(contenders, _ROUNDS, warm_up_rounds=1)
    times = {"its start": starts[len(ends) :], **times}
    print_times(f"A turn that edits one of {_FILES} files, in {size / 10**6:.0f} MB", times)
    for ours, other in (("its start", _UNTAR), *((each, _TAR) for each in ends)):
        ratio = statistics.median(times[ours]) / statistics.median(times[other])
        print(f"  {ours} / {other}: {ratio:.2f}", flush=True)
    return True  # It has figures, and no target.
