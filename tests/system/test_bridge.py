"""Workdirs, and the bridge to their files."""

import base64
import hashlib
import io
import os
import random
import tarfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from gateway_client import WorkdirRef, errors
from gateway_client.contract.tools import STREAMS, TOOLS
from tests.conformance import test_search as searches
from tests.harness.daemon import Daemon
from tests.harness.requests import WORKDIR_FIELDS, refusal

MIB = 2**20
SWAP = """import ctypes, os, sys, time
exchange = ctypes.CDLL(None).renameat2
os.symlink(sys.argv[1], "other"); os.symlink(sys.argv[1] + "/secret", "link")
print(flush=True)
while True:
    try:
        os.makedirs("d/sub", exist_ok=True)
    except OSError:
        pass
    for _ in range(5):
        time.sleep(0.0001)
        exchange(-100, b"d", -100, b"other", 2)
        exchange(-100, b"plain", -100, b"link", 2)
"""


@pytest.fixture
def client(service):
    return service.client


@pytest.fixture
def workdir(client):
    return client.create_workdir(user_id="ada")


@pytest.fixture
def sh(service, client, workdir):
    env = service.create(workdir_id=workdir.workdir_id)
    return lambda command: client.execute_command(env, command)


def names(listing):
    return [each.name for each in listing.entries]


def tar_of(*members):
    """Each is a name with bytes for a file, a target for a link, or None for a folder."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.mode, info.mtime = 0o750, 86400
            if isinstance(content, bytes):
                info.size = len(content)
            else:
                info.type = tarfile.SYMTYPE if content else tarfile.DIRTYPE
                info.linkname = content or ""
            tar.addfile(info, io.BytesIO(content) if info.size else None)
    return packed


def test_a_workdir_is_made_once_listed_and_deleted_only_when_free(service, client):
    options = {"user_id": "eve", "name": "论文", "quota_bytes": 2**50, "idempotency_key": "k"}
    workdir, again = client.create_workdir(**options), client.create_workdir(**options)
    assert (again.workdir_id, again.created.quota_bytes) == (workdir.workdir_id, 10 * 2**30)
    with pytest.raises(errors.IdempotencyKeyReused):
        client.create_workdir(user_id="eve", idempotency_key="k")
    env = service.create("eve", workdir_id=workdir.workdir_id)
    client.execute_command(env, "mkdir -p shut/in; chmod 0 shut; ln -s /etc link")
    [listed] = client.list_workdirs(user_id="eve").workdirs
    assert (listed.name, listed.environment_ids) == ("论文", [env.environment_id])
    with pytest.raises(errors.WorkdirInUse, match=env.environment_id):
        client.delete_workdir(workdir)
    client.destroy_environment(env)

    assert client.delete_workdir(workdir) == client.delete_workdir(workdir)
    assert client.list_workdirs(user_id="eve").workdirs == []
    notes = [each.read_text() for each in service.folder.glob("workdirs/*/workdir.json")]
    assert not any('"eve"' in note for note in notes)
    with pytest.raises(errors.WorkdirNotFound):
        service.create("eve", workdir_id=workdir.workdir_id)


def test_another_user_gets_403_from_every_tool(service, client, workdir):
    client.upload_workdir_file(workdir, "/workspace/f", b"ours")
    taking_one = {t.name for t in (*TOOLS, *STREAMS) if "workdir_id" in t.request.model_fields}
    assert taking_one == WORKDIR_FIELDS.keys()
    for tool in (each.name for each in TOOLS if each.name in taking_one):
        fields = WORKDIR_FIELDS[tool]
        answer = service.post(tool, {"user_id": "bob"}, workdir_id=workdir.workdir_id, **fields)
        assert refusal(answer)[:2] == (403, "NotOwner"), tool
    stolen = WorkdirRef(workdir.workdir_id, "bob")
    with pytest.raises(errors.NotOwner):
        client.download_workdir_file(stolen, "/workspace/f")
    with pytest.raises(errors.NotOwner):
        client.upload_workdir_file(stolen, "/workspace/f", bytes(2 * MIB))
    with pytest.raises(errors.NotOwner):
        client.unpack_workdir_files(stolen, tar_of(("g", b"")))
    assert client.download_workdir_file(workdir, "/workspace/f") == b"ours"


def test_nothing_is_copied_in_or_published(service, workdir):
    item = {"object_key": "k", "sha256": "0" * 64, "size_bytes": 1, "mount_path": "/workspace/f"}
    auth = {"object_scope": {"read": ["k"], "write_prefixes": ["jobs"]}}
    on_it = {"workdir_id": workdir.workdir_id}
    env = {"environment_id": service.create(**on_it).environment_id}
    for tool, fields in [
        ("create_environment", on_it | {"input_objects": [item]}),
        ("create_environment", on_it | {"artifact_prefix": "jobs/1"}),
        ("create_environment", on_it | {"default_output_paths": ["/workspace"]}),
        ("create_environment", on_it | {"sync_interval_seconds": 5}),
        ("add_inputs", env | {"input_objects": [item]}),
        ("sync_outputs", env),
        ("destroy_environment", env | {"output_paths": ["/workspace"]}),
    ]:
        assert refusal(service.post(tool, auth, **fields))[:2] == (400, "WrongFileMode"), fields
    assert service.post("get_environment_status", **env).json()["state"] == "RUNNING"


def test_the_bridge_needs_no_environment_and_bills_nothing(service, client, workdir, tmp_path):
    content, path = random.Random(0).randbytes(3 * MIB), "/workspace/数据/a b%+.bin"
    billed = client.list_pending_usage(limit=1000).records
    client.upload_workdir_file(workdir, path, content)
    client.upload_workdir_file(workdir, "/workspace/notes.md", "\ufeff温度 is up\n".encode())
    for offset, length in [(0, None), (MIB - 1, MIB + 2), (3 * MIB - 2, 9), (2**62, 5), (7, 0)]:
        wanted = content[offset:][:length]
        assert client.download_workdir_file(workdir, path, offset=offset, length=length) == wanted
    small = service.post(
        "download_workdir_file", workdir_id=workdir.workdir_id, path=path, offset=5, length=3
    ).json()
    assert (base64.b64decode(small["content_base64"]), small["size"]) == (content[5:8], 3 * MIB)
    client.save_workdir_file(workdir, path, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == content

    cut = client.preview_workdir_file(workdir, "/workspace/notes.md", max_bytes=8)
    assert (cut.content, cut.truncated, cut.size) == ("温", True, 16)
    assert client.preview_workdir_file(workdir, path).content is None
    assert client.glob_workdir_files(workdir, "**/*.bin").matches == [path]
    [match] = client.grep_workdir_files(workdir, "^温.", regex=True, glob="*.md").matches
    assert (match.line, match.text) == (1, "温度 is up")
    assert client.hash_workdir_files(workdir, offset=1).files[0].model_dump() == {
        "path": path,
        "size": 3 * MIB,
        "sha256": hashlib.sha256(content).hexdigest(),
        "mode": 0o100644,
        "link_target": None,
        "original_path": None,
    }
    with pytest.raises(errors.WrongFileType, match="recursive"):
        client.delete_workdir_file(workdir, "/workspace/数据")
    assert client.delete_workdir_file(workdir, "/workspace/数据", recursive=True).deleted_count == 2
    assert names(client.list_workdir_files(workdir)) == ["notes.md"]
    assert client.list_pending_usage(limit=1000).records == billed


def test_an_archive_is_unpacked_once_for_the_workdirs_user_and_replaces_nothing(
    client, workdir, sh
):
    client.upload_workdir_file(workdir, "/workspace/f", b"old")
    archive = tar_of(("a/b/run", b"echo ran"), ("a/link", "b/run"), ("empty", None), ("f", b"new"))
    for _ in range(2):
        client.unpack_workdir_files(workdir, archive, idempotency_key="k")
    ran = sh("a/link; cat f conflict*/f; stat -c ' %a' a empty; stat -c %Y a/b/run")
    assert ran.stdout.split() == ["ran", "oldnew", "755", "750", "86400"]
    assert sh("find . ! -uid $(id -u)").stdout == ""
    listed = client.hash_workdir_files(workdir, with_folders=True).files
    assert [(each.path, each.mode, each.link_target) for each in listed[:4]] == [
        ("/workspace/a", 0o40755, None),
        ("/workspace/a/b", 0o40755, None),
        ("/workspace/a/b/run", 0o100750, None),
        ("/workspace/a/link", 0o120777, "b/run"),
    ]


def test_unpacking_follows_no_link(client, workdir, tmp_path):
    client.unpack_workdir_files(workdir, tar_of(("out", str(tmp_path)), ("out/a", b"1")))
    mode = tmp_path.stat().st_mode
    client.unpack_workdir_files(workdir, tar_of(("out", None), ("out/b", b"2")))
    assert (list(tmp_path.iterdir()), tmp_path.stat().st_mode) == ([], mode)
    assert len(client.glob_workdir_files(workdir, "conflict*/out/*").matches) == 2


def test_a_refused_archive_changes_nothing(service, client):
    workdir = client.create_workdir(user_id="ada", quota_bytes=2 * MIB)
    first = ("first", b"1")
    for error, archive in [
        (errors.NoSpace, tar_of(first, ("zeros", bytes(3 * MIB)))),
        (errors.NoSpace, tar_of(first, ("d/" * 1000 + "f", b""))),
        (errors.InputObjectCorrupt, tar_of(first, ("../f", b""))),
        (errors.InputObjectCorrupt, io.BytesIO(tar_of(first).getvalue()[:-4])),
        (errors.InputObjectCorrupt, io.BytesIO(b"no archive")),
    ]:
        with pytest.raises(error):
            client.unpack_workdir_files(workdir, archive)
    assert names(client.list_workdir_files(workdir)) == []
    assert list(service.folder.glob(f"workdirs/{workdir.workdir_id}/drafts/*")) == []


def test_a_refused_upload_leaves_the_file_and_no_temporary_file(service, client):
    workdir = client.create_workdir(user_id="ada", quota_bytes=2 * MIB)
    client.upload_workdir_file(workdir, "/workspace/f", b"old")
    with pytest.raises(errors.FileExists):
        client.upload_workdir_file(workdir, "/workspace/f", b"new", overwrite=False)
    with pytest.raises(errors.NoSpace):
        client.upload_workdir_file(workdir, "/workspace/f", bytes(3 * MIB))
    with pytest.raises(errors.WrongFileType):
        client.upload_workdir_file(workdir, "/workspace/f/below", b"")
    damaged = WORKDIR_FIELDS["upload_workdir_file"] | {"content_base64": "eQ=="}
    answer = service.post("upload_workdir_file", workdir_id=workdir.workdir_id, **damaged)
    assert refusal(answer)[1] == "ChecksumMismatch"
    assert client.download_workdir_file(workdir, "/workspace/f") == b"old"
    assert list(service.folder.glob("workdirs/*/drafts/*")) == []

    def upload(number):
        try:
            return client.upload_workdir_file(workdir, f"/workspace/{number}", bytes(700_000)).size
        except errors.NoSpace:
            return 0

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(upload, range(8))) == 1_400_000


def test_a_key_holds_across_a_restart(service, client, workdir):
    def repeatable():
        client.upload_workdir_file(workdir, "/workspace/f", b"first", idempotency_key="up")
        return client.delete_workdir_file(workdir, "/workspace/f", idempotency_key="rm")

    first = repeatable()
    client.upload_workdir_file(workdir, "/workspace/f", b"later")
    service.restart()
    assert repeatable() == first
    assert client.download_workdir_file(workdir, "/workspace/f") == b"later"


def test_odd_entries_hang_nothing_and_odd_names_can_be_used(client, workdir, sh):
    sh(
        r"mkfifo fifo; ln -s /etc/passwd link; ln -s . loop; echo root > $'a\nb'; echo x > $'\xff';"
        r"echo nfd > $'e\xcc\x81'; touch -d @99999999999999 $'\xff';"
        "mkdir many; touch many/{1..1001}"
    )
    listed = client.list_workdir_files(workdir).entries
    assert {each.name: each.type for each in listed} == {
        "%FF": "file",
        "a%0Ab": "file",
        "e\u0301": "file",
        "fifo": "other",
        "link": "symlink",
        "loop": "symlink",
        "many": "directory",
    }
    for name in ("fifo", "link", "loop/link", "loop/a%0Ab", "many"):
        for call in (client.preview_workdir_file, client.download_workdir_file):
            with pytest.raises(errors.InvalidRequest):
                call(workdir, f"/workspace/{name}")
        with pytest.raises(errors.InvalidRequest):
            client.upload_workdir_file(workdir, f"/workspace/{name}", b"x")
    [match] = client.grep_workdir_files(workdir, "root").matches
    assert client.download_workdir_file(workdir, match.path) == b"root\n"
    assert client.download_workdir_file(workdir, "/workspace/e\u0301") == b"nfd\n"
    for name in ("fifo", "loop", "%FF"):
        assert client.delete_workdir_file(workdir, f"/workspace/{name}").deleted_count == 1

    page = client.list_workdir_files(workdir, "/workspace/many")
    rest = client.list_workdir_files(workdir, "/workspace/many", after=page.entries[-1].name)
    assert (page.truncated, len(page.entries), names(rest)) == (True, 1000, ["999"])


def test_two_names_with_one_spelling_are_on_one_page(client, workdir, sh):
    sh(r"touch a{001..999} 'b\c' b%5Cc z")
    page = client.list_workdir_files(workdir)
    rest = client.list_workdir_files(workdir, after=page.entries[-1].name)
    assert (len(page.entries), names(rest)) == (999, ["b%5Cc", "b%5Cc", "z"])


def test_the_bridge_searches_as_a_sandbox_does(client, workdir, sh):
    grep = partial(client.grep_workdir_files, workdir)
    sh(searches.ENCODED)
    searches.assert_skipped_files_are_named(grep)
    sh(f"rm *; {searches.LONG_LINE}")
    searches.assert_a_long_line_is_one_line(grep)


def test_a_slow_search_ends_and_holds_up_nothing_meanwhile():
    # The worker has a low priority, so on a busy host no other test's search may have this limit.
    hasty = Daemon(settings={"limits.search_timeout_seconds": 2})
    with hasty, ThreadPoolExecutor() as pool:
        client = hasty.client
        workdir = client.create_workdir(user_id="ada")
        sh = partial(client.execute_command, hasty.create(workdir_id=workdir.workdir_id))
        sh("printf 'a%.0s' {1..80} > f; echo ! >> f")
        search = pool.submit(client.grep_workdir_files, workdir, "(a+)+$", regex=True)
        answered = 0
        while not search.done():
            answered += names(client.list_workdir_files(workdir)) == sh("ls").stdout.split()
        with pytest.raises(errors.SearchAborted):
            search.result()
    # A daemon that ran the search itself would answer once before it, and once after.
    assert answered > 2


def test_swapping_a_folder_for_a_link_never_leads_the_bridge_outside(
    service, client, workdir, tmp_path
):
    def outside():
        entries = [tmp_path, *tmp_path.rglob("*")]
        return {
            each: (each.lstat().st_ctime_ns, each.is_file() and each.read_text())
            for each in entries
        }

    (tmp_path / "sub").mkdir(0o500)
    for name in ("secret", "f", "host-only"):
        (tmp_path / name).write_text("host-only")
    before = outside()
    for name in ("d/secret", "plain"):
        client.upload_workdir_file(workdir, f"/workspace/{name}", b"inside")
    env = service.create(workdir_id=workdir.workdir_id)
    swapper = client.start_command(env, f"python3 - {tmp_path}", stdin=SWAP, wait_seconds=30)
    often = [
        lambda: client.download_workdir_file(workdir, "/workspace/d/secret"),
        lambda: client.preview_workdir_file(workdir, "/workspace/plain"),
        lambda: client.list_workdir_files(workdir, "/workspace/d"),
        lambda: client.upload_workdir_file(workdir, "/workspace/d/f", b"inside"),
        lambda: client.upload_workdir_file(workdir, "/workspace/d/made/f", b"inside"),
    ]
    # Each of these starts a process.
    seldom = [
        lambda: client.grep_workdir_files(workdir, "i|o", regex=True),
        lambda: client.glob_workdir_files(workdir, "**", "/workspace/d"),
        lambda: client.delete_workdir_file(workdir, "/workspace/d/f"),
        lambda: client.delete_workdir_file(workdir, "/workspace/d/sub", recursive=True),
    ]

    def attempt(call):
        try:
            answer = repr(call())
        except (errors.InvalidRequest, errors.FileNotFound, errors.PermissionDenied):
            return call, "refused"
        assert "host-only" not in answer
        return call, "answered"

    calls = often * 400 + seldom * 12
    random.Random(0).shuffle(calls)
    with ThreadPoolExecutor(4) as pool:
        outcomes = Counter(pool.map(attempt, calls))
    assert client.cancel_command(env, swapper.command_id).code == "CommandCancelled"
    assert outside() == before
    assert all(outcomes[call, kind] for call in often for kind in ("answered", "refused"))


def test_every_read_of_a_skill_checks_the_grant_and_a_link_in_one_is_refused(service, client):
    own, root = WorkdirRef(None, "sam"), service.folder / "skills"
    for name in ("mine", "theirs", "linked"):
        (root / name).mkdir(parents=True)
        (root / name / "SKILL.md").write_text(f"about {name}")
    (root / "mine/.git").mkdir()
    (root / "mine/.git/SKILL.md").write_text("about a token")
    (root / "linked/config").symlink_to(service.folder / "config.yaml")
    with pytest.raises(errors.SkillUnusable, match="linked/config"):
        client.grant_skill("linked", user_id="sam")
    with pytest.raises(errors.SkillNotFound):
        client.grant_skill("absent", user_id="sam")
    client.grant_skill("theirs", user_id="kim")
    assert client.grant_skill("mine", user_id="sam").granted == ["mine"]
    assert client.list_skills(user_id="sam").available == ["linked", "mine", "theirs"]

    assert names(client.list_workdir_files(own, "/skills")) == ["mine"]
    [match] = client.grep_workdir_files(own, "about", "/skills").matches
    assert client.download_workdir_file(own, match.path) == b"about mine"
    with pytest.raises(errors.SkillNotGranted):
        client.download_workdir_file(own, "/skills/mine/.git/SKILL.md")
    client.revoke_skill("mine", user_id="sam")
    for name in ("mine", "theirs", "absent"):
        with pytest.raises(errors.SkillNotGranted):
            client.preview_workdir_file(own, f"/skills/{name}/SKILL.md")


def test_racing_grants_and_starts_end_with_the_last_word_even_after_a_kill(service, client):
    (folder := service.folder / "skills/raced").mkdir(parents=True)
    (folder / "f").write_text("1")
    changes = [client.grant_skill, client.revoke_skill] * 6
    with ThreadPoolExecutor(8) as pool:
        starts = [pool.submit(service.create) for _ in range(3)]
        list(pool.map(lambda change: change("raced", user_id="ada"), changes))
    envs = [each.result() for each in starts]

    def seen():
        return {
            client.execute_command(env, "ls -A /skills; cat /skills/*/f").stdout for env in envs
        }

    assert seen() == ({"raced\n1"} if client.list_skills(user_id="ada").granted else {""})
    (folder / "f").write_text("2")
    client.grant_skill("raced", user_id="ada")
    service.restart()
    assert seen() == {"raced\n2"}
    client.revoke_skill("raced", user_id="ada")
    assert seen() == {""}


def test_a_volume_that_is_not_mounted_is_an_error_and_not_an_empty_workdir(
    service, client, workdir
):
    client.upload_workdir_file(workdir, "/workspace/f", b"x")
    root = service.folder / "workdirs"
    os.rename(root, root.with_name("away"))
    try:
        with pytest.raises(errors.ComputeUnavailable, match="mounted"):
            client.list_workdir_files(workdir)
        with pytest.raises(errors.ComputeUnavailable, match="mounted"):
            service.create(workdir_id=workdir.workdir_id)
        with pytest.raises(errors.ComputeUnavailable, match="mounted"):
            client.delete_workdir(workdir)
    finally:
        os.rename(root.with_name("away"), root)
    assert names(client.list_workdir_files(workdir)) == ["f"]


def test_both_are_off_until_they_are_configured():
    with Daemon(settings={"workdirs.root": "${UNSET:-}", "skills.root": None}) as service:
        for tool, fields, key in [
            ("create_workdir", {}, "workdirs.root"),
            ("create_environment", {"workdir_id": "wd_0"}, "workdirs.root"),
            ("grant_skill", {"name": "x"}, "skills.root"),
        ]:
            status, _, message = refusal(service.post(tool, **fields))
            assert (status, key in message) == (400, True)
