import pytest

from tests.harness.cluster import Namespace
from tests.harness.console import browser, open_console, page  # noqa: F401


@pytest.fixture(scope="module")
def namespace():
    with Namespace() as made:
        yield made
