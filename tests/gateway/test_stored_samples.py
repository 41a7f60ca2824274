from decimal import Decimal

import pytest

from tests.harness.billing import usage
from tests.harness.gateway import content_of
from tests.promises import samples

SAMPLES = [
    pytest.param(kind, each, id=each.name)
    for kind, newest in samples.GATEWAY_SAMPLES.items()
    for each in sorted({newest, *samples.STORED.glob(f"gateway-{kind}-*")})
]


@pytest.mark.parametrize(("kind", "sample"), SAMPLES)
async def test_what_any_version_stored_opens_whole(database_url, tmp_path, kind, sample):
    then = samples.unpack(sample, folder := tmp_path / "sample")
    samples.restore_gateway_database(database_url, folder)
    async with samples.gateway_side(database_url, folder) as (storage, billing):
        await billing.settle(usage(400, environment_id="env_charged"))
        await billing.top_up("ada", "12.345678", idempotency_key="paid")
        assert samples.shaped_like(then, await samples.gateway_answers(storage, billing)) == then

        [first] = [each for each in then["versions"] if each["size_bytes"] == len(b"first")]
        restored = await storage.restore_file(first["file_id"], "ada")
        assert await content_of(storage, restored) == b"first"
        await billing.settle(usage(60))
        assert (await billing.account("ada")).cash_balance == Decimal("12.195678")
