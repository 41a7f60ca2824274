import os

import pytest


@pytest.fixture
def kills():
    return int(os.environ.get("CHAOS_KILLS", 20))


@pytest.fixture
def seed():
    return int(os.environ.get("CHAOS_SEED", 1))
