import pytest
import trio

from gateway_client import errors
from runtime.concurrency.nurseries import background_nursery, fail_fast_nursery


@pytest.mark.parametrize("open_nursery", [fail_fast_nursery, background_nursery])
def test_a_refusal_that_comes_with_a_cancellation_is_in_no_group(open_nursery):
    async def main():
        with trio.CancelScope() as outer:
            async with open_nursery() as nursery:
                nursery.start_soon(trio.sleep_forever)
                outer.cancel()
                raise errors.BackendUnavailable("the channel dropped")

    with pytest.raises(errors.BackendUnavailable):
        trio.run(main)


def test_a_refusal_from_a_library_s_own_nursery_is_in_no_group():
    async def main():
        async with fail_fast_nursery(), trio.open_nursery():
            raise errors.BackendUnavailable("the channel dropped")

    with pytest.raises(errors.BackendUnavailable):
        trio.run(main)
