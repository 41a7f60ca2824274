import contextlib

import pytest
import trio

from daemon.throttle import Throttle, ThrottleSettings
from gateway_client import errors


def admitted_count(throttle, user, tries):
    count = 0
    for _ in range(tries):
        with contextlib.suppress(errors.TooManyCalls), throttle.admitted(user, "read_file"):
            count += 1
    return count


async def test_a_user_gets_their_rate_and_saves_up_one_second_of_it(autojump_clock):
    throttle = Throttle(ThrottleSettings(user_calls_per_second=10))
    assert [admitted_count(throttle, user, 30) for user in ("ada", "ada", "bob")] == [10, 0, 10]
    for number in range(3000):
        admitted_count(throttle, f"passer-by {number}", 1)
    await trio.sleep(0.5)
    assert admitted_count(throttle, "ada", 30) == 5
    await trio.sleep(60)
    assert admitted_count(throttle, "ada", 30) == 10


async def test_a_full_share_or_service_still_takes_the_calls_that_free_it():
    throttle = Throttle(ThrottleSettings(user_calls_in_flight=2, calls_in_flight=3))
    with contextlib.ExitStack() as calls:
        for user in ("ada", "ada", "bob"):
            calls.enter_context(throttle.admitted(user, "execute_command"))
        for user, refusal in (("ada", errors.TooManyCalls), ("bob", errors.Overloaded)):
            with pytest.raises(refusal, match="calls_in_flight"):
                calls.enter_context(throttle.admitted(user, "execute_command"))
            calls.enter_context(throttle.admitted(user, "destroy_environment"))
    assert admitted_count(throttle, "ada", 5) == 5
