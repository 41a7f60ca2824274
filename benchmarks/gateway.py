"""Whether a manifest's and settlement's times grow faster than their counts."""

import contextlib
import hashlib
import io
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from benchmarks.timing import Contender, interleave, meets
from gateway_client import Artifact
from gateway_client.billing import Billing
from gateway_client.client.environ import objects_from
from gateway_client.database.engine import Database
from gateway_client.storage import StorageService, StorageSettings
from tests.harness.billing import LEASE, prices, usage
from tests.harness.minio import Minio

_FEW, _MANY = 1000, 10_000
_MANIFEST_ROUNDS = 9
# Time in step with the count gives 10, with a few percent of noise to either side.
_MOST_GROWTH = 10.5


def store_artifacts(minio: Minio) -> dict[int, list[Artifact]]:
    objects, sha256 = objects_from(minio.variables()), hashlib.sha256(b"x").hexdigest()

    def store(count: int, number: int) -> Artifact:
        objects.put(key := f"jobs/{count}/{number}", io.BytesIO(b"x"))
        path = f"/workspace/{number % 50}/{number}"
        return Artifact(
            artifact_id=key, object_key=key, sha256=sha256, size_bytes=1, logical_path=path
        )

    with ThreadPoolExecutor(4) as pool:
        return {n: list(pool.map(store, [n] * n, range(n))) for n in (_FEW, _MANY)}


async def gateway_growth(
    new_url: Callable[[], str], minio: Minio, artifacts: dict[int, list[Artifact]]
) -> bool:
    with contextlib.ExitStack() as stack:
        small, large = (stack.enter_context(contextlib.closing(Database(new_url()))) for _ in "12")
        await small.open()
        await large.open()
        settings = StorageSettings(storage_backend="s3")
        storage = StorageService(large, settings, objects_from(minio.variables()))
        seconds = {
            "a manifest": await _manifests(storage, artifacts),
            "settlements": await _settlements(Billing(small, prices()), Billing(large, prices())),
        }
    print(f"\n{'The Gateway on ' + large.engine.name:<44}{_FEW:>9}{_MANY:>9}")
    for name, (few, many) in seconds.items():
        print(f"  {name + ', s':<42}{few:9.2f}{many:9.2f}")
    met = [
        meets(f"{name}, growth", many / few, _MOST_GROWTH) for name, (few, many) in seconds.items()
    ]
    return all(met)


async def _manifests(storage: StorageService, artifacts: dict[int, list[Artifact]]) -> list[float]:
    """A round has 10,000 files for each size, so that garbage collection falls on both alike."""

    def contender(count: int) -> Contender:
        async def build() -> None:
            for _ in range(_MANY // count):
                assert len(await storage.build_input_manifest("ada", str(count))) == count

        return build

    for count, files in artifacts.items():
        await storage.register_artifacts("ada", str(count), files)
    times = await interleave({str(n): contender(n) for n in artifacts}, _MANIFEST_ROUNDS)
    return [statistics.median(times[str(n)]) / 1000 / (_MANY // n) for n in artifacts]


async def _settlements(few: Billing, many: Billing) -> list[float]:
    """Two databases fill side by side, each with one user's turns, all paid in cash."""
    spent = {few: 0.0, many: 0.0}
    for billing in spent:
        await billing.change_plan("ada", "cash")
        await billing.top_up("ada", 1000, idempotency_key="k")
    order = [few] * _FEW + [many] * _MANY
    random.Random(0).shuffle(order)
    for billing in order:
        record = usage(30, await billing.place_hold("ada", "t1", lease=LEASE))
        started = time.perf_counter()
        await billing.settle(record)
        spent[billing] += time.perf_counter() - started
    assert [(await each.account("ada")).cash_balance for each in spent] == [950, 500]
    return list(spent.values())
