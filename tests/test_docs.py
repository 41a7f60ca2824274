import re

import pytest

from gateway_client.contract import signing
from scripts.reference import DOCS, pages
from tests.harness.docs import PAGES, python_examples


def test_the_reference_pages_are_current():
    stale = [path.name for path, text in pages().items() if path.read_text() != text]
    assert not stale, "run: nox -s docs"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_signing_example_signs_as_the_service_does():
    names = {}
    exec(python_examples(DOCS / "api.md")[0], names)
    body = {"auth_context": {"issued_at": 1, "nonce": "n"}, "content": "温度"}
    assert names["sign"]("s", "/p", body) == signing.sign("s", "POST", "/p", body)
