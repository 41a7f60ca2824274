import pytest

from tests.harness.cluster import Namespace


@pytest.fixture(scope="module")
def namespace():
    with Namespace() as made:
        yield made
