import secrets
from datetime import UTC, datetime, timedelta

import sqlalchemy as sa

from gateway_client.billing import Pricing
from gateway_client.contract.admin.usage import UsageRecord
from gateway_client.database import tables

LEASE = timedelta(minutes=2)


def prices(price="0.05", version="v1"):
    minutes = {"tiny": 5, "cash": 0, "pro": 300, "max": 1000}
    return Pricing.model_validate(
        {
            "compute_pricing": {
                "version": version,
                "overtime_price_per_minute": price,
                "resource_class_multipliers": {"large": "2.5"},
            },
            "plans": {name: {"monthly_compute_minutes": each} for name, each in minutes.items()},
        }
    )


def usage(seconds, budget=None, user_id="ada", environment_id=None):
    """As much of a record as settlement reads."""
    return UsageRecord.model_construct(
        environment_id=environment_id or f"env_{secrets.token_hex(8)}",
        user_id=user_id,
        thread_id="t1",
        runtime_seconds=seconds,
        resource_class="small",
        budget_snapshot=budget and budget.model_dump(mode="json"),
    )


def rows(database, table):
    return database.read(sa.select(table).order_by(*table.primary_key))


def everything(database):
    return {each.name: rows(database, each) for each in tables.metadata.sorted_tables}


class Clock:
    def __init__(self):
        self.now = datetime(2030, 1, 31, 12, tzinfo=UTC)

    def __call__(self):
        return self.now

    def advance(self, **by):
        self.now += timedelta(**by)
