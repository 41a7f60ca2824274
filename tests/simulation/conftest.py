import pytest
import structlog
import trio
from trio.testing import MockClock

from tests.simulation.world import World


@pytest.fixture(autouse=True, scope="module")
def quiet_logs():
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("critical"))
    yield
    structlog.reset_defaults()


@pytest.fixture
async def world(nursery):
    assert isinstance(trio.lowlevel.current_clock(), MockClock), "the test must take autojump_clock"
    world = World(nursery)
    yield world
    assert world.database.is_down or not world.supervisor.restarts.total()
