"""The start and the end of a Gateway's turn, by the number of files in its thread."""

import contextlib
import secrets
from collections.abc import AsyncIterator

from benchmarks.scaling.stopwatch import Stopwatch
from benchmarks.scaling.tools import make_files
from gateway_client.gateway import Gateway, Turn
from tests.harness.billing import prices
from tests.harness.daemon import Daemon

_EDIT = "date +%N >> d/1"


@contextlib.asynccontextmanager
async def gateway_for(service: Daemon) -> AsyncIterator[Gateway]:
    (pricing := service.folder / "pricing.json").write_text(prices().model_dump_json())
    own = {
        "GATEWAY_DATA_DIR": str(service.folder / "gateway"),
        "GATEWAY_PRICING_FILE": str(pricing),
        "STORAGE_BACKEND": "directory",
        "STORAGE_DIRECTORY": str(service.folder / "data/objects"),
    }
    gateway = Gateway.from_env(service.client_variables | own)
    async with gateway.lifespan():
        await gateway.billing.change_plan("ada", "max")
        yield gateway


async def turns(gateway: Gateway, count: int, watch: Stopwatch) -> None:
    async def begin(keep_seconds: int) -> Turn:
        opening = gateway.turn("ada", thread_id, keep_seconds=keep_seconds)
        await (turn := await stack.enter_async_context(opening)).environment()
        return turn

    thread_id, stack = secrets.token_hex(4), contextlib.AsyncExitStack()
    for start, command, end, keep_seconds in (
        ("with no files", make_files("d", count), "all files new", 0),
        ("with the files", _EDIT, "one file edited", 0),
        ("with the files", _EDIT, "kept, one file edited", 600),
        ("kept", "rm -r d", "all files deleted", 0),
    ):
        turn = await watch(f"start, {start}", begin(keep_seconds))
        assert (await turn.execute(command)).exit_code == 0
        await watch(f"end, {end}", stack.aclose())
        assert not turn.result.problems
