"""What the database itself holds to, whatever program writes to it."""

import pytest
import sqlalchemy as sa

from gateway_client.database import tables
from tests.harness.billing import rows, usage

AMOUNTS = {
    "user_balances": ("cash_balance", "total_spent", "compute_overtime_charged"),
    "wallet_ledger": ("amount", "balance_after"),
    "compute_usage_log": ("overtime_charged",),
}


def test_every_amount_is_numeric_12_6(database):
    with database.engine.connect() as connection:
        kinds = [
            str(column["type"])
            for table, names in AMOUNTS.items()
            for column in sa.inspect(connection).get_columns(table)
            if column["name"] in names
        ]
    assert kinds == ["NUMERIC(12, 6)"] * 6


async def test_a_charge_cannot_be_entered_twice(billing, database):
    await billing.top_up("ada", 1, idempotency_key="k")
    await billing.settle(usage(60))
    for table, key in [(tables.ledger, "idempotency_key"), (tables.usage_log, "environment_id")]:
        again = sa.insert(table).values(dict(rows(database, table)[-1]) | {"id": 99})
        with pytest.raises(sa.exc.IntegrityError, match=key):
            database.run(sa.Connection.execute, again)
