import re

from tests.harness.installs import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]


def python_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
