import re

from tests.harness.installs import CHECKOUT

PAGES = sorted(
    each for where in (".", "docs", "deploy/*") for each in CHECKOUT.glob(f"{where}/*.md")
)


def python_examples(page):
    return examples(page, "python")


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
