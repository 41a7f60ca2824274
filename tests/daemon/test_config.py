import pytest

from daemon.cli.dev_config import dev_config, write_env_file
from daemon.cli.env_file import read_env_file
from daemon.config import load_config
from daemon.errors import ConfigError

SECRETS = {"EXECUTION_HMAC_SECRET": "h" * 16, "EXECUTION_ADMIN_TOKEN": "a" * 16}
LEAST = "object_storage:\n  bucket: results\n"


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **environ):
        (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "config.yaml", SECRETS | environ)

    return load


def test_the_defaults_are_safe_and_paths_follow_the_file(load, tmp_path):
    config = load(LEAST + "local:\nserver:\n  port:\n")
    assert (config.server.host, config.server.port) == ("127.0.0.1", 9020)
    assert (config.local.runtime, config.local.allow_process_sandbox) == ("podman", False)
    assert config.storage.path == tmp_path / "data/exec_service.db"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    assert load(LEAST.replace("\n", "\r\n"), encoding) == load(LEAST)


@pytest.mark.parametrize("value", ["0123456701234567", "a: b # ${NOT_AGAIN} 'c'"])
def test_a_variable_stays_text(load, value):
    config = load(LEAST + "auth:\n  hmac_secret: ${S}\nserver:\n  port: ${P:-81}", S=value)
    assert (config.auth.hmac_secret.get_secret_value(), config.server.port) == (value, 81)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("local:\n  max_env_per_user: 3", "local.max_env_per_user: is not a known name"),
        ("local:\n  max_envs_per_user: many", "local.max_envs_per_user: .* integer"),
        ("resource_classes: {small: {memory: 2 bananas}}", "resource_classes.small.memory"),
        ("server: {host: '${ABSENT}'}", "server.host: the variable ABSENT is not set"),
        ("object_storage: {}", "line 3: object_storage is given twice"),
        ("local:\n\truntime: podman", "line 4: has a tab"),
        ("```", "line 3: has a backquote"),
        ("server:\n  port:\xa081", "line 4: has a no-break space"),
        ("server:\n\xa0\xa0port: 81", "line 4: has a no-break space"),
        ("local:\n  runtime_root: /srv\u200b", "line 4: has a zero width space"),
        ("server：", "line 3: has a fullwidth colon"),
        ("auth:\n  hmac_secret: “hunter2hunter2hunter2”", "line 4: has a left double quotation"),
        ("auth: {hmac_secret: “hunter2hunter2hunter2”}", "line 3: has a left double quotation"),
        ("local:\n  runtime_root: /srv\xa0# note", "line 4: has a no-break space"),
        ("auth:\n  hmac_secret: *hunter2hunter2hunter2", r"line 4: .* begins with \*"),
        ("auth:\n  hmac_secret: !hunter2hunter2hunter2", "line 4: .* begins with !"),
        ("auth:\n  hmac_secret: !hunter2!hunter2hunter2", "line 4: .* begins with !"),
        ("storage: {dsn: 'postgresql://db'}", "storage.dsn: must name a file"),
        ("auth: {hmac_secret: hunter2}", "auth.hmac_secret: must have at least 16"),
        ("auth:\n  hmac_secret: hunter2: x", "line 4"),
        ("warm_pools: {pools: [{min_idle: 3, max_idle: 1}]}", "max_idle must not be less"),
        ("warm_pools: {pools: [{}, {}]}", "warm_pools.pools.1: repeats"),
        ("warm_pools: {pools: [{resource_class: huge}]}", "warm_pools.pools.0.resource_class"),
        ("a: &a [*a]", "nested too deeply"),
    ],
)
def test_a_fault_is_named_and_no_value_is_quoted(load, text, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        load(LEAST + text)
    assert "hunter2" not in str(refusal.value)


def test_a_missing_secret_names_both_places_for_it(load):
    with pytest.raises(ConfigError, match=r"auth\.admin_token: is missing.*EXECUTION_ADMIN_TOKEN"):
        load(LEAST, EXECUTION_ADMIN_TOKEN="")


def test_set_changes_one_key_and_keeps_its_neighbours(tmp_path):
    overrides = ["resource_classes.small.memory=512Mi", "local.accept_unenforced_limits=[cpu]"]
    config = dev_config(tmp_path, None, None, None, overrides)
    assert config.resource_classes["small"].memory == 2**29
    assert "medium" in config.resource_classes
    assert (config.local.accept_unenforced_limits, config.local.runtime) == ({"cpu"}, "process")


@pytest.mark.parametrize("name", ["plain", "with space $x", "it's"])
def test_dev_reads_back_what_it_wrote(tmp_path, name):
    folder = tmp_path / name
    folder.mkdir()
    config = dev_config(folder, None, None, None, [])
    write_env_file(folder / ".env", config, "http://127.0.0.1:1")
    assert read_env_file(folder / ".env")["STORAGE_DIRECTORY"] == str(folder / "objects")
    assert dev_config(folder, None, None, None, []).auth == config.auth


def test_comments_and_the_middle_of_a_value_may_hold_any_character(load, tmp_path):
    config = load(LEAST + "# “a”：\xa0\nlocal:  #\xa0\n  runtime_root: 实验\u3000“一”")
    assert config.local.runtime_root == tmp_path / "实验\u3000“一”"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("SECRET: hunter2", "write NAME=value"),
        ("SECRET='hunter2", "close any quote"),
        ("hunter2", "write NAME=value"),
        ("SECRET=“hunter2”", "curly quote"),
    ],
)
def test_no_line_of_an_env_file_is_passed_over(tmp_path, line, message):
    (tmp_path / ".env").write_text(f"# Note\nexport A=b\n\n{line}\n")
    with pytest.raises(ConfigError, match=f"line 4: .*{message}") as refusal:
        read_env_file(tmp_path / ".env")
    assert "hunter2" not in str(refusal.value)
