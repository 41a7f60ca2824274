from datetime import timedelta

import trio

from gateway_client.contract.auth import AuthContext
from supervisor.store import nonces
from tests.harness.clock import EPOCH, virtual_clock
from tests.harness.steps import sql_steps_in
from workers.nonce_gc import BATCH, INTERVAL_SECONDS, collect_nonces


def claim_all(transaction, names, seconds):
    fields = {"user_id": "ada", "thread_id": "t", "issued_at": 0, "token": "0" * 64}
    expiry = EPOCH + timedelta(seconds=seconds)
    return sum(
        nonces.claim(transaction, AuthContext(nonce=name, **fields), EPOCH, expiry)
        for name in names
    )


async def test_one_round_deletes_all_expired_nonces_and_no_other(database, mock_clock, nursery):
    old = [str(number) for number in range(2 * BATCH + 1)]
    await database.write(claim_all, old, 1)
    await database.write(claim_all, ["young"], INTERVAL_SECONDS + 1)
    mock_clock.jump(INTERVAL_SECONDS)
    nursery.start_soon(collect_nonces, database, virtual_clock)
    # Only the worker's sleep between rounds has a deadline this far away.
    while trio.lowlevel.current_statistics().seconds_to_next_deadline != INTERVAL_SECONDS:
        await trio.lowlevel.checkpoint()
    assert await database.write(claim_all, ["young"], 1) == 0
    assert await database.write(claim_all, old, 1) == len(old)


async def test_a_batch_costs_no_more_in_a_larger_table(database):
    costs, now = [], EPOCH + timedelta(seconds=2)
    for count in (20, 200):
        await database.write(claim_all, [f"old {count} {n}" for n in range(count)], 1)
        await database.write(claim_all, [f"young {count} {n}" for n in range(count)], 3)
        deleted, steps = await database.write(sql_steps_in, nonces.delete_expired, now, 5)
        assert deleted == 5
        costs.append(steps)
    assert costs[1] <= costs[0]
