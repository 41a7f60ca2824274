"""Reads YAML as people type and paste it. No error quotes a line, which may hold a secret."""

import re
import unicodedata
from typing import Any

import yaml

from daemon.errors import ConfigError

_UNSEEN = "[\u00a0\u2000-\u200d\u202f\u2060\u3000]"
# Where these pass for a space, a colon or a quote, YAML would take them into a name or a value.
_LOOKALIKE = re.compile(
    rf"[ -]*(?:[\w.-]+ *({_UNSEEN}|\uff1a)"  # In or for the colon.
    rf"|(?:[\w.-]+: *)?({_UNSEEN}|[\u2018\u201c])"  # Before a name or a value.
    rf"|[\w.-]+: *[\[{{](?:.*[,:])? *([\u2018\u201c])"  # The same, between brackets.
    rf"|.*({_UNSEEN}) *(?:#|$))"
)
_COMMENT = re.compile(r"(^|[ \t])#.*")
_STRAY = {
    "'\\t'": "has a tab; use spaces",
    "'`'": "has a backquote; leave out a Markdown fence",
    # YAML's own messages would quote the value.
    "undefined alias": "has a value that begins with *; put it in quotes",
    " tag ": "has a value that begins with !; put it in quotes",
}


def parse_yaml(text: str | bytes) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        plainer = (said for sign, said in _STRAY.items() if sign in str(error.problem))
        raise ConfigError(f"{line}{next(plainer, error.problem)}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"is not UTF-8 text: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise ConfigError("is nested too deeply") from None


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, and leaves scalars as text for the settings models to convert.

    YAML's own conversions would read the secret 0123 as 83 and the region `no` as false.
    """

    def check_printable(self, data: str) -> None:
        super().check_printable(data)
        for number, line in enumerate(data.removeprefix("\ufeff").splitlines(), 1):
            if found := _LOOKALIKE.match(_COMMENT.sub("", line)):
                name = unicodedata.name("".join(found.groups(""))).lower()
                raise ConfigError(f"line {number}: has a {name}; type that part again")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise ConfigError(f"line {key.start_mark.line + 1}: {key.value} is given twice")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


for _kind in ("bool", "int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", lambda _, node: node.value)
