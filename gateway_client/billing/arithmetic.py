"""Minutes and money, as pure functions."""

import bisect
import calendar
import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

from gateway_client.database.columns import to_money


@dataclass(frozen=True)
class Claim:
    """The most that one unsettled turn may cost."""

    minutes: int
    price: Decimal
    kept_minutes: int = 0
    """Free minutes that the account has lost since it began. It shares them with those that were
    open with it, so what one uses is taken from all."""
    is_sealed: bool = False
    """It began before the latest grant, of which it gets nothing."""


def billed_minutes(runtime_seconds: float) -> int:
    return max(1, math.ceil(Decimal(str(runtime_seconds)) / 60))


def worst_cost(claims: Sequence[Claim], free_minutes: int) -> Decimal:
    """If every turn runs to its limit, and the cheapest are the ones to get the free minutes."""
    cost, kept_used = Decimal(0), 0
    for claim in sorted(claims, key=lambda claim: claim.price):
        kept = min(claim.minutes, max(claim.kept_minutes - kept_used, 0))
        free = 0 if claim.is_sealed else min(claim.minutes - kept, max(free_minutes, 0))
        kept_used, free_minutes = kept_used + kept, free_minutes - free
        cost += to_money((claim.minutes - kept - free) * claim.price)
    return cost


def affordable_minutes(
    claims: Sequence[Claim], free_minutes: int, cash: Decimal, price: Decimal
) -> int:
    """The longest further turn that can be paid for, in whatever order all of them settle."""
    alone = free_minutes + int(cash / price)
    return bisect.bisect_right(
        range(1, alone + 1),
        cash,
        key=lambda minutes: worst_cost([*claims, Claim(minutes, price)], free_minutes),
    )


def months_after(start: datetime, months: int) -> datetime:
    year, month = divmod(start.year * 12 + start.month - 1 + months, 12)
    day = min(start.day, calendar.monthrange(year, month + 1)[1])
    return start.replace(year=year, month=month + 1, day=day)
