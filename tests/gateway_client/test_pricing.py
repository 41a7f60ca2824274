import hashlib
import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway_client import errors
from gateway_client.billing import Pricing
from gateway_client.billing.arithmetic import Claim, affordable_minutes, worst_cost

SOUND = """{"compute_pricing": {"overtime_price_per_minute": 0.07, "currency": "元",
 "resource_class_multipliers": {"large": 1.1}}, "tokens": {"price": 1},
 "plans": {"pro": {"monthly_compute_minutes": 300, "monthly_price": 49}}}"""


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "pricing.json").write_text(text, encoding)
        return Pricing.load(tmp_path / "pricing.json")

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prices_are_exact_however_the_file_was_saved(load, encoding):
    pricing = load(SOUND, encoding)
    assert (pricing.price_of("small"), pricing.price_of("large")) == (
        Decimal("0.07"),
        Decimal("0.077"),
    )
    assert pricing.compute_pricing.currency == "元"


def test_the_version_is_the_given_one_or_the_files_hash(load):
    assert load(SOUND).version == hashlib.sha256(SOUND.encode()).hexdigest()[:8]
    assert load(SOUND.replace('"currency"', '"version": "v7", "currency"')).version == "v7"


@pytest.mark.parametrize("price", [0, -1, None, "free", True])
def test_no_price_lets_a_turn_run_without_limit(load, price):
    with pytest.raises(errors.PricingConfigError, match=rf"version \w+, overtime\w+ {price}\)"):
        load(SOUND.replace("0.07", json.dumps(price)))


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('"currency"', '"curency"', "curency"),
        ('"monthly_price"', '"max_runtime_second"', "is it max_runtime_seconds"),
        ('"monthly_price"', '"monthly_compute_minutes"', "given twice"),
        ('"pro"', '"starter"', "must be 0"),
        ("49}", "49,}", "line 3: .*49,}.* no comma before"),
        ('"plans"', '// Plans\n"plans"', "line 3: .*// Plans.* no comment"),
        (SOUND, "\n", "is empty"),
        ("300", "2.5", "monthly_compute_minutes"),
    ],
)
def test_a_mistake_is_named(load, old, new, named):
    with pytest.raises(errors.PricingConfigError, match=named):
        load(SOUND.replace(old, new))


_prices = st.decimals("0.01", 2, places=3)


@given(
    claims=st.lists(st.builds(Claim, st.integers(1, 9), _prices), max_size=3).flatmap(
        st.permutations
    ),
    free=st.integers(0, 12),
    cash=st.decimals(0, 9, places=2),
    price=_prices,
)
def test_what_is_affordable_can_be_paid_in_any_order_and_no_more_is(claims, free, cash, price):
    minutes = affordable_minutes(claims, free, cash, price)
    assert worst_cost([*claims, Claim(minutes + 1, price)], free) > cash
    for place in range(len(claims) + 1 if minutes else 0):
        left, paid = free, 0
        for claim in [*claims[:place], Claim(minutes, price), *claims[place:]]:
            paid += max(claim.minutes - left, 0) * claim.price
            left = max(left - claim.minutes, 0)
        assert paid <= cash
