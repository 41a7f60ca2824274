import pytest

from daemon.logs import command_fields
from supervisor.model.redaction import redact, redact_end


@pytest.mark.parametrize(
    "text",
    [
        "export OPENAI_API_KEY=hunter2 && run",
        "DB='x hunter2' run",
        "curl -H 'Authorization: Bearer hunter2' x",
        "mysql --password hunter2",
        "curl -u ada:hunter2 x",
        "git clone https://ada:hunter2@host/x",
        '{"token": "hunter2"}',
        "echo sk-hunter2abcdef",
        "x" * 45 + " http://ada:hunter2xxxxxxxxxxxxxxxxxxx@host",
    ],
)
def test_secrets_are_hidden(text):
    assert "hunter2" not in redact(text, 64)


def test_an_ordinary_command_is_shown_without_its_heredoc():
    fields = command_fields("python3 - --n=3 <<EOF\nprivate\nEOF")
    assert fields["command_preview"] == "python3 - --n=3 <<EOF"


@pytest.mark.parametrize("shown", range(1, 30))
def test_the_end_of_a_text_shows_no_part_of_a_secret_that_the_cut_divides(shown):
    end = redact_end("x" * 999 + " password=QQQQQQQQQQQQ failed", shown)
    assert "Q" not in end
    assert end.endswith(" failed"[-shown:])
