import base64
import hashlib
import os
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway_client import errors

pytestmark = pytest.mark.reuses_env

MIB = 2**20
ODD_NAMES = [
    "a b",
    "100%",
    "a%20b",
    "a+b",
    "it's",
    'say "hi"',
    "-rf",
    "结果🙂",
    "$(id)",
    "[x]*?",
    "é",
]


def test_text_goes_in_and_out_unchanged(client, env, sh):
    content = "温度 é 🙂\r\nsecond\u2028line\n\nno end"
    assert client.write_file(env, "/workspace/a/b/c.txt", content).bytes_written == 37
    read = client.read_file(env, "/workspace/a/b/c.txt")
    assert (read.content, read.total_lines, read.truncated) == (content, 4, False)
    client.write_file(env, "/__global__/empty", "")
    assert client.read_file(env, "/__global__/empty").total_lines == 0


def test_a_write_replaces_in_one_step_and_keeps_the_mode(client, env, sh):
    sh("echo old > run.sh; chmod 750 run.sh; ln run.sh before")
    client.write_file(env, "/workspace/run.sh", "echo new")
    assert sh("./run.sh; cat before; stat -c %a run.sh; ls -A").stdout.split() == [
        *("new", "old", "750", "before", "run.sh")
    ]


def test_reading_pages_through_a_long_file(client, env, sh):
    sh("seq 200000 > n; head -c 2000000 /dev/zero | tr '\\0' x > line")
    sh("printf '%01000d\\n' $(seq 1500) > wide")
    first = client.read_file(env, "/workspace/n")
    assert (first.content.split()[-1], first.total_lines, first.truncated) == (
        "2000",
        200_000,
        True,
    )
    assert (
        client.read_file(env, "/workspace/n", offset=150_000, limit=2).content == "150001\n150002\n"
    )
    last = client.read_file(env, "/workspace/n", offset=199_999)
    assert (last.content, last.truncated) == ("200000\n", False)
    assert client.read_file(env, "/workspace/n", offset=10**9).content == ""
    wide = client.read_file(env, "/workspace/wide")
    assert (len(wide.content), wide.truncated) == (MIB // 1001 * 1001, True)
    with pytest.raises(errors.FileTooLarge, match="download_file"):
        client.read_file(env, "/workspace/line")


@pytest.mark.parametrize("content", ["温度".encode("gbk"), b"\x7fELF\0\0"], ids=["gbk", "binary"])
def test_what_is_not_utf8_points_to_download(client, env, content):
    client.upload_file(env, "/workspace/f", content)
    with pytest.raises(errors.NotText, match=r"not UTF-8.*download_file"):
        client.read_file(env, "/workspace/f")
    assert client.download_file(env, "/workspace/f") == content


def test_edits_change_only_what_they_name(client, env):
    client.upload_file(env, "/workspace/f", b"r\r\ns\r\n\xff")
    edited = client.edit_file(env, "/workspace/f", "r\r\ns", "r\r\nt")
    assert client.download_file(env, "/workspace/f") == b"r\r\nt\r\n\xff"
    assert (edited.occurrences, edited.diff.endswith("-s\r\n+t\r\n")) == (1, True)

    client.write_file(env, "/workspace/f", "x x\n")
    with pytest.raises(errors.EditMismatch, match="2 times"):
        client.edit_file(env, "/workspace/f", "x", "y")
    with pytest.raises(errors.EditMismatch, match="was not found in"):
        client.edit_file(env, "/workspace/f", "z", "y")
    assert client.edit_file(env, "/workspace/f", "x", "y", replace_all=True).occurrences == 2
    assert client.read_file(env, "/workspace/f").content == "y y\n"


def test_an_edit_with_plain_newlines_keeps_a_files_crlf(client, env):
    client.upload_file(env, "/workspace/f", b"r\r\ns\r\n")
    client.edit_file(env, "/workspace/f", "r\ns", "r\nt")
    assert client.download_file(env, "/workspace/f") == b"r\r\nt\r\n"


@pytest.mark.any_user
def test_large_content_works_up_to_the_limits(service, client, env, sh):
    client.write_file(env, "/workspace/f", "a" * 100_000 + "b" * 200_000)
    client.edit_file(env, "/workspace/f", "b" * 200_000, "c" * 200_000)
    assert client.read_file(env, "/workspace/f").content == "a" * 100_000 + "c" * 200_000
    with pytest.raises(errors.FileTooLarge):
        client.edit_file(env, "/workspace/f", "a", "a" * 20, replace_all=True)

    content = os.urandom(10 * MIB)
    place = {"environment_id": env.environment_id, "remote_path": "/tmp/big"}

    def upload(content):
        digest, encoded = hashlib.sha256(content).hexdigest(), base64.b64encode(content).decode()
        return service.post("upload_file", content_base64=encoded, sha256=digest, **place)

    assert upload(content).is_success
    downloaded = service.post("download_file", **place).json()
    assert base64.b64decode(downloaded["content_base64"]) == content
    refused = upload(content + b"x")
    assert (refused.status_code, "content_base64" in refused.text) == (413, True)
    sh("echo >> /tmp/big")
    assert service.post("download_file", **place).json()["code"] == "FileTooLarge"
    with pytest.raises(errors.FileTooLarge):
        client.edit_file(env, "/tmp/big", "a", "b")


@pytest.mark.any_user
def test_parallel_edits_and_writes_are_all_kept(client, env):
    client.write_file(env, "/workspace/f", "".join(f"<{n}>\n" for n in range(40)))
    versions = [str(n % 10) * 200_000 for n in range(40)]

    def change(n):
        client.edit_file(env, "/workspace/f", f"<{n}>", f"[{n}]")
        client.write_file(env, "/workspace/g", versions[n])
        assert client.read_file(env, "/workspace/g").content in versions

    with ThreadPoolExecutor(10) as pool:
        list(pool.map(change, range(40)))
    assert client.read_file(env, "/workspace/f").content == "".join(f"[{n}]\n" for n in range(40))


def test_odd_names_work_in_every_tool_and_in_artifacts(service, client, minio):
    inputs = [minio.put(f"/workspace/in/{name}", name.encode()) for name in ODD_NAMES]
    env = service.create(input_objects=inputs)
    for name in ODD_NAMES:
        folder = f"/workspace/{name}"
        path = f"{folder}/{name}"
        assert client.read_file(env, f"/workspace/in/{name}").content == name
        client.upload_file(env, path, b"one")
        client.write_file(env, path, "two")
        client.edit_file(env, path, "two", name)
        assert (
            client.execute_command(env, 'cat -- "$N"', env={"N": name}, cwd=folder).stdout == name
        )
        assert [(e.name, e.path) for e in client.list_dir(env, folder + "/").entries] == [
            (name, path)
        ]
        assert client.glob_files(env, "*", folder).matches == [path]
        assert [match.path for match in client.grep_files(env, name, folder).matches] == [path]
        assert client.download_file(env, path) == name.encode()
    saved = minio.contents(client.destroy_environment(env))
    assert saved == {f"/workspace/{name}/{name}": name.encode() for name in ODD_NAMES}


def test_an_existing_name_wins_over_its_nfc_form(client, env, sh):
    decomposed = unicodedata.normalize("NFD", "é")
    sh(f"echo made > {decomposed}")
    assert client.read_file(env, f"/workspace/{decomposed}").content == "made\n"
    client.write_file(env, f"/tmp/{decomposed}", "new")
    assert sh("ls /tmp").stdout == "é\n"


def test_unspeakable_names_are_listed_read_and_collected_escaped(client, minio, env, sh):
    sh(r"echo 1 > $'a\nb'; echo 2 > $'c\377'; echo 3 > 'd\e'; echo 4 > %2e%2e")
    expected = {"%252e%252e": b"4\n", "a%0Ab": b"1\n", "c%FF": b"2\n", "d%5Ce": b"3\n"}
    assert [entry.name for entry in client.list_dir(env).entries] == list(expected)
    expected = {f"/workspace/{name}": content for name, content in expected.items()}
    matches = client.glob_files(env, "*").matches
    assert {path: client.download_file(env, path) for path in matches} == expected

    sh("echo 5 > a%0Ab")
    saved = minio.contents(client.destroy_environment(env))
    assert saved == expected | {"/workspace/a%0Ab": b"5\n", "/workspace/a%0Ab~1": b"1\n"}


@pytest.mark.needs("non_root")
def test_odd_entries_hang_nothing_and_gaps_are_reported(client, minio, env, sh, python3):
    sh("mkfifo fifo; ln -s /etc link; echo hit > plain; mkdir locked; echo hit > locked/f")
    sh(f"chmod 0 locked/f locked; {python3} -c 'import socket; socket.socket(1).bind(\"sock\")'")
    assert {entry.name: entry.type for entry in client.list_dir(env).entries} == {
        "fifo": "other",
        "link": "symlink",
        "locked": "directory",
        "plain": "file",
        "sock": "other",
    }
    for name in ("fifo", "sock", "locked"):
        with pytest.raises((errors.WrongFileType, errors.PermissionDenied)):
            client.read_file(env, f"/workspace/{name}")
        with pytest.raises(errors.WrongFileType):
            client.write_file(env, f"/workspace/{name}", "x")
    with pytest.raises(errors.PermissionDenied):
        client.list_dir(env, "/workspace/locked")
    found = client.grep_files(env, "hit")
    assert [match.path for match in found.matches] == ["/workspace/plain"]
    assert found.unreadable == ["/workspace/locked"]

    ended = client.destroy_environment(env)
    assert set(minio.contents(ended)) == {"/workspace/plain", "/workspace/locked/f"}
    assert {each.logical_path: each.reason for each in ended.skipped_artifacts} == {
        "/workspace/fifo": "special_file",
        "/workspace/link": "symlink",
        "/workspace/sock": "special_file",
    }
    assert not ended.artifacts_partial


def test_missing_and_mistaken_paths_say_what_is_wrong(client, env, sh):
    sh("touch file; mkdir folder")
    for call in (client.read_file, client.download_file, client.list_dir):
        with pytest.raises(errors.FileNotFound, match="/workspace/absent"):
            call(env, "/workspace/absent")
    for search in (client.grep_files, client.glob_files):
        with pytest.raises(errors.FileNotFound):
            search(env, "x", "/workspace/absent")
    with pytest.raises(errors.FileNotFound):
        client.edit_file(env, "/workspace/absent", "a", "b")
    with pytest.raises(errors.WrongFileType, match="is a folder"):
        client.read_file(env, "/workspace/folder")
    with pytest.raises(errors.WrongFileType, match="not a folder"):
        client.list_dir(env, "/workspace/file")
    with pytest.raises(errors.WrongFileType):
        client.write_file(env, "/workspace/file/below", "x")
    with pytest.raises(errors.InvalidPath, match="255 bytes"):
        client.write_file(env, "/workspace/new/" + "n" * 256, "x")
    assert sh("ls").stdout == "file\nfolder\n"


def test_grep_and_glob(service, client, minio):
    env = service.create(input_objects=[minio.put("/workspace/ro.md", b"a.b\n", read_only=True)])
    client.execute_command(
        env, r"mkdir -p s/d; printf 'x\na.b\r\n' > s/d/f.py; echo aXb > t.txt; printf 'a.b\0' > bin"
    )

    def grep(*arguments, **options):
        found = client.grep_files(env, *arguments, **options).matches
        return [(each.path.removeprefix("/workspace/"), each.line, each.text) for each in found]

    def glob(pattern):
        return [
            path.removeprefix("/workspace/") for path in client.glob_files(env, pattern).matches
        ]

    assert grep("a.b") == [("ro.md", 1, "a.b"), ("s/d/f.py", 2, "a.b")]
    assert grep("^a.b$", regex=True, glob="*.{txt,py}") == [
        ("s/d/f.py", 2, "a.b"),
        ("t.txt", 1, "aXb"),
    ]
    assert grep("X", "/workspace/t.txt") == [("t.txt", 1, "aXb")]
    assert glob("*") == ["bin", "ro.md", "t.txt"]
    assert glob("**/*.py") == glob("/workspace/s/*/f.p?") == ["s/d/f.py"]
    with pytest.raises(errors.InvalidRequest, match="pattern"):
        grep("(", regex=True)


def test_long_listings_are_cut_and_say_so(client, env, sh):
    sh("for n in $(seq 1001); do echo x > $n; done")
    listing, names, lines = (
        client.list_dir(env),
        client.glob_files(env, "*"),
        client.grep_files(env, "x"),
    )
    assert (len(listing.entries), len(names.matches), len(lines.matches)) == (1000, 1000, 1000)
    assert {(each.truncated, each.code) for each in (listing, names, lines)} == {
        (True, "ResultLimitExceeded")
    }
    sh("rm 1")
    assert not (client.list_dir(env).truncated or client.glob_files(env, "*").truncated)


def test_an_endless_search_is_stopped_while_commands_go_on(client, env, sh):
    client.write_file(env, "/workspace/f", "a" * 100 + "!")
    with ThreadPoolExecutor() as pool:
        search = pool.submit(client.grep_files, env, "(a+)+$", regex=True)
        seen = sh("until grep -qs exec-searc[h] /proc/*/comm; do :; done", timeout_seconds=20)
        assert seen.exit_code == 0
        with pytest.raises(errors.SearchAborted, match="2 s"):
            search.result()
