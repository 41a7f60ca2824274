import pytest

from daemon.logs import command_fields
from supervisor.model.redaction import KnownValues, redact, redact_end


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
    fields = command_fields("python3 - --n=3 <<EOF\nprivate\nEOF", KnownValues([]))
    assert fields["command_preview"] == "python3 - --n=3 <<EOF"


@pytest.mark.parametrize("shown", range(1, 30))
def test_the_end_of_a_text_shows_no_part_of_a_secret_that_the_cut_divides(shown):
    end = redact_end("x" * 999 + " password=QQQQQQQQQQQQ failed", shown)
    assert "Q" not in end
    assert end.endswith("failed") == (shown >= len("failed"))


def test_a_long_token_is_hidden_to_its_end_and_an_errors_name_is_no_secret():
    assert "Q" not in redact_end("Authorization: Bearer eyJ" + "Q" * 2000 + "\nfailed", 800)
    assert redact("KeyError: 'price'", 100) == "KeyError: 'price'"


@pytest.mark.parametrize(
    "value", ["Q" * 20_000, "QQQQ QQ\n" * 300, "Q".join(map(str, range(700)))], ids=len
)
def test_no_part_of_a_variable_is_shown_however_long_it_is(value):
    known = KnownValues([value])
    for text in (value, f"a {value} b", f"{'x ' * 1900}{value}{' x' * 1900}"):
        assert "Q" not in known.head(text, 400) + known.tail(text, 800)
