"""Bounds that neither a config nor a command's output can get past."""

from pathlib import Path

import pytest

from daemon.config import build_config
from daemon.errors import ConfigError
from daemon.logs import output_fields
from supervisor.model.redaction import KnownValues
from tests.simulation.world import SECRETS


@pytest.mark.parametrize(
    "limit",
    [
        *("command_timeout_seconds", "search_timeout_seconds", "max_runtime_seconds"),
        *("max_command_bytes", "max_output_bytes", "max_transfer_bytes"),
        *("max_read_bytes", "max_read_lines", "max_edit_bytes", "max_results"),
    ],
)
def test_no_config_lifts_a_tools_limit_without_end(limit):
    document = {"object_storage": {"backend": "directory"}, "limits": {limit: 10**9}}
    with pytest.raises(ConfigError, match=rf"limits\.{limit}: .*less than or equal"):
        build_config(document, Path("/"), SECRETS)


def test_the_log_gets_the_sizes_of_output_and_only_a_clean_start_of_stderr():
    fields = output_fields(3, "温度", "password=hunter2 " + "x" * 1000, KnownValues([]))
    preview = fields.pop("stderr_preview")
    assert fields == {"exit_code": 3, "stdout_bytes": 6, "stderr_bytes": 1017}
    assert preview == "password=[redacted] ".ljust(256, "x")
