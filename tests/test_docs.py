import re

import pytest

from daemon.config import SECRET_VARIABLES, load_config
from daemon.yaml_text import parse_yaml
from gateway_client.contract import signing
from scripts.reference import DOCS, pages
from tests.harness.docs import PAGES, examples, python_examples
from tests.harness.installs import CHECKOUT


def test_the_reference_pages_are_current():
    stale = [path.name for path, text in pages().items() if path.read_text() != text]
    assert not stale, "run: nox -s docs"


each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    def exists(file, anchor):
        target = page.parent / (file or page.name)
        if not anchor:
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
        return anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]

    links = re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text())
    assert [link for link in links if not exists(*link)] == []


@each_page
def test_named_source_files_exist(page):
    tops = "daemon|supervisor|runtime|workers|gateway_client|tests|scripts|deploy|docs|examples"
    named = re.findall(rf"`((?:{tops})/[\w./-]+)", page.read_text())
    assert [path for path in named if not (CHECKOUT / path).exists()] == []


@pytest.mark.parametrize("text", [each for page in PAGES for each in examples(page, "yaml")])
def test_the_config_examples_load(tmp_path, text):
    (tmp_path / "config.yaml").write_text(f"object_storage: {{bucket: results}}\n{text}")
    config = load_config(
        tmp_path / "config.yaml", dict.fromkeys(SECRET_VARIABLES.values(), "s" * 16)
    )
    assert config.model_fields_set >= parse_yaml(text).keys()


def test_the_signing_example_signs_as_the_service_does():
    names = {}
    exec(python_examples(DOCS / "api.md")[0], names)
    body = {"auth_context": {"issued_at": 1, "nonce": "n"}, "content": "温度"}
    assert names["sign"]("s", "/p", body) == signing.sign("s", "POST", "/p", body)
