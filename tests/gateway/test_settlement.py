import asyncio
import contextlib
import itertools
import json
import random
from decimal import Decimal

import pytest
import sqlalchemy as sa

from gateway_client import errors
from gateway_client.billing import Billing
from gateway_client.database import tables
from gateway_client.database.engine import Database
from tests.harness.billing import LEASE, everything, prices, rows, usage
from tests.harness.forks import CONTEXT


async def test_free_minutes_go_first_and_then_cash(billing, database):
    await billing.change_plan("ada", "tiny")
    await billing.top_up("ada", 1, idempotency_key="k")
    charges = [await billing.settle(usage(seconds)) for seconds in (0, 60, 60.001)]
    assert [each.compute_minutes for each in charges] == [1, 1, 2]
    charge = await billing.settle(usage(200, environment_id="env_x"))
    assert (charge.overtime_minutes, charge.overtime_charged) == (3, Decimal("0.15"))

    account = await billing.account("ada")
    assert (account.cash_balance, account.compute_overtime_charged) == (
        Decimal("0.85"),
        Decimal("0.15"),
    )
    assert (account.compute_minutes_remaining, account.compute_minutes_used) == (0, 8)
    [entry] = [row for row in rows(database, tables.ledger) if row["direction"] == "debit"]
    assert (entry["entry_type"], entry["source_type"]) == ("compute_overtime", "compute_usage")
    assert (entry["idempotency_key"], entry["balance_after"]) == (
        "compute:ada:t1:env_x",
        Decimal("0.85"),
    )
    logged = rows(database, tables.usage_log)[-1]
    assert json.loads(logged["pricing_snapshot"])["pricing_version"] == "v1"
    assert [each.environment_id for each in await billing.charges("ada", limit=1)] == ["env_x"]


async def test_an_amount_is_rounded_once_and_half_up(billing):
    billing.pricing = prices("0.0000015")
    await billing.top_up("ada", 1, idempotency_key="k")
    assert (await billing.settle(usage(180))).overtime_charged == Decimal("0.000005")


async def test_too_little_cash_changes_nothing_until_a_top_up(billing, database):
    await billing.change_plan("ada", "tiny")
    before, record = everything(database), usage(360)
    with pytest.raises(errors.InsufficientComputeBalance):
        await billing.settle(record)
    with pytest.raises(errors.AccountNotFound):
        await billing.settle(usage(60, user_id="stranger"))
    assert everything(database) == before
    await billing.top_up("ada", "0.05", idempotency_key="k")
    assert not (await billing.settle(record)).already_settled
    assert (await billing.settle(record)).already_settled


def settle_ten_times(database_url, all_ready, results):
    async def main():
        database = Database(database_url)
        await database.open()
        billing, record = Billing(database, prices()), usage(600, environment_id="env_x")
        all_ready.wait(60)
        return await asyncio.gather(*(billing.settle(record) for _ in range(10)))

    results.put([f"{each.already_settled}:{each.overtime_charged}" for each in asyncio.run(main())])


async def test_fifty_settlements_from_five_processes_charge_once(billing, database, database_url):
    await billing.change_plan("ada", "tiny")
    await billing.top_up("ada", 100, idempotency_key="k")
    assert sorted(settle_together(database_url)) == ["False:0.250000"] + ["True:0.250000"] * 49
    assert (await billing.account("ada")).cash_balance == Decimal("99.75")
    assert len(rows(database, tables.usage_log)) == 1


def settle_together(database_url):
    shared = (database_url, CONTEXT.Barrier(5), results := CONTEXT.Queue())
    settlers = [CONTEXT.Process(target=settle_ten_times, args=shared) for _ in range(5)]
    for each in settlers:
        each.start()
    return [charge for _ in settlers for charge in results.get(timeout=120)]


class Injected(Exception):
    pass


async def test_a_failure_after_any_statement_leaves_nothing_behind(billing, database):
    await billing.change_plan("ada", "tiny")
    await billing.top_up("ada", 1, idempotency_key="k")
    record = usage(600, await billing.place_hold("ada", "t1", lease=LEASE))
    before, seen, failed_after = everything(database), [], []

    def fail_at_the_next_statement(connection, cursor, statement, *_):
        seen.append(statement.split()[0])
        if len(seen) > len(failed_after):
            failed_after.append(seen[-1])
            raise Injected

    for _ in range(30):
        seen.clear()
        sa.event.listen(database.engine, "after_cursor_execute", fail_at_the_next_statement)
        try:
            charge = await billing.settle(record)
            break
        except Injected:
            pass
        finally:
            sa.event.remove(database.engine, "after_cursor_execute", fail_at_the_next_statement)
        assert everything(database) == before
    assert failed_after == seen
    assert failed_after[-4:] == ["INSERT", "INSERT", "UPDATE", "DELETE"]
    assert (charge.already_settled, charge.overtime_charged) == (False, Decimal("0.25"))
    assert rows(database, tables.holds) == []


async def test_a_claim_that_another_program_left_unfinished_is_not_taken_as_paid(billing, database):
    await billing.change_plan("ada", "tiny")
    await billing.settle(record := usage(60))
    pending = sa.update(tables.usage_log).values(settlement_status="pending")
    database.run(lambda connection: connection.execute(pending))
    with pytest.raises(errors.SettlementIncomplete):
        await billing.settle(record)


@pytest.mark.parametrize("change", ["price", "upgrade", "downgrade", "month", "minutes"])
async def test_a_turn_costs_the_same_settled_before_or_after_a_change(billing, clock, change):
    async def make_change(user):
        if change == "price":
            billing.pricing = prices("9", "v2")
        elif change == "month":
            clock.advance(days=40)
            await billing.refresh_quotas()
        elif change == "minutes":
            left = (await billing.account(user)).compute_minutes_remaining
            await billing.adjust(user, minutes=-left, actor="a", reason="r", idempotency_key=user)
        else:
            plan = {"upgrade": "pro", "downgrade": "cash"}[change]
            await billing.change_plan(user, plan, immediately=True)

    records = {}
    for user in ("early", "late"):
        await billing.change_plan(user, "tiny")
        await billing.top_up(user, 1, idempotency_key=user)
        budget = await billing.place_hold(user, "t1", lease=LEASE, resource_class="large")
        records[user] = usage(8 * 60, budget, user)
    early = await billing.settle(records["early"])
    for user in records:
        await make_change(user)
    late = await billing.settle(records["late"])
    assert early.overtime_charged == late.overtime_charged == Decimal("0.375")
    first, second = [await billing.account(user) for user in records]
    assert first.cash_balance == second.cash_balance
    assert first.compute_minutes_remaining == second.compute_minutes_remaining


@pytest.mark.parametrize("seed", [1, 2])
async def test_over_a_random_history_the_books_add_up(billing, database, clock, seed):
    chance, keys = random.Random(seed), map(str, itertools.count())
    open_turns, settled = [], []

    async def step(user):
        cash = Decimal(chance.randrange(1, 10**6)) / 10**6
        match chance.choice(
            ["begin"] * 4 + ["end"] * 4 + ["pay", "plan", "adjust", "time", "price", "again"]
        ):
            case "begin":
                size, seconds = chance.choice(["small", "large"]), chance.randrange(60, 900)
                budget = await billing.place_hold(
                    user, "t1", lease=LEASE, resource_class=size, max_runtime_seconds=seconds
                )
                longest = budget.effective_max_runtime_seconds
                open_turns.append(
                    usage(chance.choice([longest, longest * chance.random()]), budget, user)
                )
            case "end" if open_turns:
                settled.append(open_turns.pop(chance.randrange(len(open_turns))))
                assert not (await billing.settle(settled[-1])).already_settled
            case "again" if settled:
                assert (await billing.settle(chance.choice(settled))).already_settled
            case "pay":
                await billing.top_up(user, cash, idempotency_key=next(keys))
            case "plan":
                plan = chance.choice(["starter", "cash", "tiny", "tiny", "tiny", "pro"])
                await billing.change_plan(user, plan, immediately=chance.random() < 0.7)
            case "adjust":
                change = {"cash": cash - Decimal("0.6"), "minutes": chance.randint(-4, 4)}
                with contextlib.suppress(errors.InsufficientComputeBalance):
                    await billing.adjust(
                        user, **change, actor="a", reason="r", idempotency_key=next(keys)
                    )
            case "time":
                clock.advance(days=chance.randrange(20))
                await billing.refresh_quotas()
            case "price":
                billing.pricing = prices(cash / 10 + Decimal("0.01"), next(keys))

    for _ in range(500):
        # Whatever has happened since, a turn that was allowed can be paid for.
        with contextlib.suppress(errors.ComputeQuotaExceeded):
            await step(chance.choice(["ada", "bob"]))
    for record in open_turns:
        await billing.settle(record)

    books = everything(database)
    assert books["compute_holds"] == []
    assert len(books["compute_usage_log"]) == len(settled + open_turns) > 50
    for balance in books["user_balances"]:
        entries = [row for row in books["wallet_ledger"] if row["user_id"] == balance["user_id"]]
        runs = [
            row for row in books["compute_usage_log"] if row["user_id_int"] == balance["user_id"]
        ]
        signed = [row["amount"] * {"credit": 1, "debit": -1}[row["direction"]] for row in entries]
        assert list(itertools.accumulate(signed)) == [row["balance_after"] for row in entries]
        assert min(itertools.accumulate(signed)) >= 0
        assert sum(signed) == balance["cash_balance"]
        assert total(runs, "overtime_charged") == balance["compute_overtime_charged"] > 0
        assert total(runs, "compute_minutes") == balance["compute_minutes_lifetime"]
        left = total(entries, "compute_minutes") - total(runs, "quota_minutes")
        assert left == balance["compute_minutes_remaining"] >= 0


def total(found, column):
    return sum(row[column] for row in found)
