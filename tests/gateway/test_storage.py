import hashlib
import io
import os
import secrets
from datetime import timedelta

import anyio
import pytest

from gateway_client import Artifact, DirectoryObjects, errors
from gateway_client.client.environ import objects_from
from gateway_client.database import tables
from gateway_client.storage import StorageService, StorageSettings
from tests.harness.billing import rows
from tests.harness.gateway import content_of, tree_of

on_every_backend = pytest.mark.parametrize("backend", ["local", "directory", "s3"])


@pytest.fixture
def backend():
    return "s3"


@pytest.fixture
def storage(database, backend, offline, tmp_path, clock):
    async def shared_thread_owner(user_id, thread_id):
        return "ada" if (user_id, thread_id) == ("bob", "shared") else None

    settings = StorageSettings(
        gateway_data_dir=tmp_path, storage_backend=backend, storage_max_file_size_bytes=5 * 2**20
    )
    objects = {"directory": DirectoryObjects(tmp_path / "objects"), "s3": objects_from(offline)}
    return StorageService(
        database,
        settings,
        objects.get(backend),
        shared_thread_owner=shared_thread_owner,
        clock=clock,
    )


@pytest.fixture
def put(storage):
    return lambda path, content=b"x", thread_id="t1", **options: storage.put_file(
        "ada", path, content, thread_id=thread_id, **options
    )


@pytest.fixture
def made(storage):
    """An artifact, as the service would have stored it."""

    def store(path, content, base=None):
        key = f"jobs/{secrets.token_hex(8)}"
        storage.contents.objects.put(key, io.BytesIO(content))
        return Artifact(
            artifact_id=secrets.token_hex(8),
            object_key=key,
            sha256=hashlib.sha256(content).hexdigest(),
            size_bytes=len(content),
            logical_path=path,
            file_id=base and base.file_id,
        )

    return store


def is_stored(storage, record):
    return bool(storage.contents.objects.sizes([record.object_key]))


@on_every_backend
async def test_bytes_files_and_streams_come_back_as_they_went_in(storage, put):
    content = os.urandom(3 * 2**20 + 5)

    async def stream(times):
        for start in list(range(0, len(content), 70_000)) * times:
            yield content[start : start + 70_000]

    for data in (content, io.BytesIO(content), stream(1)):
        record = await put("数据/a b+%.csv", data)
        assert await content_of(storage, record) == content
    assert (record.logical_path, record.version) == ("/workspace/数据/a b+%.csv", 3)
    assert (record.sha256, record.mime_type) == (hashlib.sha256(content).hexdigest(), "text/csv")
    assert await content_of(storage, await put("empty", b"")) == b""
    with pytest.raises(errors.FileTooLarge):
        await put("large", stream(1000))
    await storage.probe()


@on_every_backend
async def test_a_deleted_or_replaced_version_can_be_restored_until_cleanup(storage, put, clock):
    first = await put("f", b"1")
    second = await put("f", b"2")
    await storage.delete_file(second.file_id, "ada")
    assert await tree_of(storage) == {}
    with pytest.raises(errors.FileNotFound):
        await storage.open_read(second.file_id, "ada")
    assert [each.version for each in await storage.list_versions(first.file_id, "ada")] == [2, 1]

    clock.advance(days=6)
    assert await storage.clean_up() == 0
    await storage.restore_file(first.file_id, "ada")
    clock.advance(days=2)
    assert await storage.clean_up() == 1
    assert (await tree_of(storage), is_stored(storage, second)) == ({"/workspace/f": b"1"}, False)
    with pytest.raises(errors.FileNotFound):
        await storage.restore_file(second.file_id, "ada")


async def test_a_file_expires_on_time_and_its_object_goes_later(storage, put, clock):
    record = await put("f", expires_at=clock.now + timedelta(hours=1))
    assert len(await storage.build_input_manifest("ada", "t1")) == 1
    clock.advance(hours=1)
    assert (
        await storage.build_input_manifest("ada", "t1")
        == await storage.list_files("ada", "t1")
        == []
    )
    await storage.clean_up()
    clock.advance(days=8)
    await storage.clean_up()
    assert not is_stored(storage, record)


async def test_listing_goes_by_tree_folder_and_page(storage, put):
    for path in ("a", "d/b", "d/e/c", "d.txt", "d_%/x", "/__global__/g"):
        await put(path)
    await put("a", thread_id="t2")
    await put("p", thread_id=None, project_id="p1")

    async def listed(*scope, **options):
        return [each.logical_path for each in await storage.list_files("ada", *scope, **options)]

    assert await listed("t1", folder="d") == ["/workspace/d/b", "/workspace/d/e/c"]
    assert await listed("t1", after="/workspace/a", limit=2) == [
        "/workspace/d.txt",
        "/workspace/d/b",
    ]
    assert await listed() == await listed("t2", folder="/__global__") == ["/__global__/g"]
    assert await listed(project_id="p1") == ["/workspace/p"]
    assert await storage.list_files("bob", "t1") == []


async def test_a_bad_path_stores_nothing(storage, put):
    await put("d/f")
    for path in ("../x", "a/../../x", "", "a\0", "a\\b", "n" * 300, "d/" * 600 + "x"):
        with pytest.raises(errors.InvalidPath):
            await put(path)
    for path in ("d", "d/f/g"):
        with pytest.raises(errors.FileExists):
            await put(path)
    with pytest.raises(errors.InvalidRequest, match="thread_id"):
        await put("f", thread_id="../t")
    assert list(await tree_of(storage)) == ["/workspace/d/f"]


async def test_writers_at_once_leave_one_current_version(storage, put):
    async with anyio.create_task_group() as tasks:
        for number in range(8):
            tasks.start_soon(put, "f", b"%d" % number)
    [record] = await storage.list_files("ada", "t1")
    assert record.version == len(await storage.list_versions(record.file_id, "ada")) == 8


async def test_a_store_that_is_down_fails_the_upload_and_leaves_no_file(
    storage, put, store_relay, database, clock
):
    store_relay.refuse_requests_with = b"PUT"
    with pytest.raises(errors.ObjectStorageUnavailable):
        await put("f")
    assert await storage.list_files("ada", "t1") == []
    clock.advance(days=2)
    await storage.clean_up()
    assert [row["status"] for row in rows(database, tables.files)] == ["purged"]


async def test_only_the_owner_writes_and_only_a_shared_thread_is_read(storage, put):
    private, shared = await put("f"), await put("f", b"s", thread_id="shared")
    for refused in (storage.open_read, storage.delete_file, storage.list_versions):
        with pytest.raises(errors.FileNotFound):
            await refused(private.file_id, "bob")
    with pytest.raises(errors.FileNotFound):
        await storage.delete_file(shared.file_id, "bob")
    assert await content_of(storage, shared, "bob") == b"s"

    [given] = await storage.build_input_manifest("bob", "b1", ["/workspace", "/threads/shared"])
    assert (given.mount_path, given.read_only) == ("/threads/shared/f", True)
    await storage.delete_file((await put("gone", thread_id="t1")).file_id, "ada")
    await put("folder/f", thread_id="t1")
    await put("folder/f", b"newer", thread_id="t1")
    for asked in (("bob", "b1", ["/threads/shared"]), ("ada", "t1")):
        inputs = await storage.build_input_manifest(*asked)
        assert await storage.input_file_ids(*asked) == {e.mount_path: e.file_id for e in inputs}
    with pytest.raises(errors.Forbidden):
        await storage.build_input_manifest("bob", "b1", ["/threads/t1"])
    assert await storage.build_input_manifest("bob", "t1") == []
    with pytest.raises(errors.Forbidden, match="read-only"):
        await storage.build_input_manifest("bob", "shared")
    with pytest.raises(errors.Forbidden, match="read-only"):
        await storage.put_file("bob", "g", b"", thread_id="shared")


async def test_a_manifest_has_every_file_or_is_refused(storage, put):
    assert await storage.build_input_manifest("ada", "t1") == []
    record = await put("z", b"123")
    await put("d/a")
    await put("g", thread_id=None)
    await put("o", thread_id="t2")
    paths = ["/workspace", "/__global__", "/threads/t2/"]
    manifest = await storage.build_input_manifest("ada", "t1", paths)
    assert [(each.mount_path, each.read_only) for each in manifest] == [
        ("/__global__/g", False),
        ("/threads/t2/o", True),
        ("/workspace/d/a", False),
        ("/workspace/z", False),
    ]
    assert (manifest[-1].file_id, manifest[-1].sha256) == (record.file_id, record.sha256)
    with pytest.raises(errors.InvalidPath):
        await storage.build_input_manifest("ada", "t1", ["/etc"])

    storage.contents.objects.put(record.object_key, io.BytesIO(b"12"))
    with pytest.raises(errors.InputObjectCorrupt, match="/workspace/z"):
        await storage.build_input_manifest("ada", "t1")
    with pytest.raises(errors.ChecksumMismatch):
        await storage.open_read(record.file_id, "ada")
    storage.contents.objects.delete(record.object_key)
    with pytest.raises(errors.InputObjectMissing, match="/workspace/z"):
        await storage.build_input_manifest("ada", "t1")


async def test_registering_again_changes_nothing_even_after_later_work(
    storage, put, made, database
):
    edited, removed = await put("edited"), await put("removed")
    results = [made("/workspace/edited", b"2", edited), made("/__global__/new", b"n")]
    first = await storage.register_artifacts("ada", "t1", results, [removed.file_id])
    assert await storage.register_artifacts("ada", "t1", results, [removed.file_id]) == first
    assert await tree_of(storage) == {"/workspace/edited": b"2"}
    assert await tree_of(storage, None) == {"/__global__/new": b"n"}

    await storage.delete_file(first[0].file_id, "ada")
    await put("removed", b"back")
    before = rows(database, tables.files)
    await storage.register_artifacts("ada", "t1", results, [removed.file_id])
    assert rows(database, tables.files) == before


async def test_two_turns_that_change_one_file_both_keep_their_work(storage, put, made):
    base, doomed, gone = await put("r.md"), await put("doomed"), await put("gone")
    first = [made("/workspace/r.md", b"1", base), made("/workspace/doomed", b"kept", doomed)]
    first += [made("/workspace/same", b"="), made("/workspace/d", b"file")]
    await storage.register_artifacts("ada", "t1", first, [gone.file_id])
    second = [made("/workspace/r.md", b"2", base), made("/workspace/gone", b"edit", gone)]
    second += [made("/workspace/same", b"="), made("/workspace/d/f", b"below")]
    placed = await storage.register_artifacts("ada", "t1", second, [doomed.file_id])

    assert [each.conflict_of for each in placed] == [
        *("/workspace/r.md", "/workspace/gone", None, "/workspace/d/f")
    ]
    assert placed[0].logical_path.startswith("/workspace/r (conflict 2030-01-31 ")
    tree = await tree_of(storage)
    assert (tree["/workspace/r.md"], tree[placed[0].logical_path]) == (b"1", b"2")
    assert sorted(tree.values()) == [b"1", b"2", b"=", b"below", b"edit", b"file", b"kept"]


async def test_a_turn_cannot_delete_another_trees_file(storage, put):
    other = await put("f", thread_id="t2")
    await storage.register_artifacts("ada", "t1", [], [other.file_id])
    await storage.register_artifacts("bob", "t2", [], [other.file_id])
    assert await tree_of(storage, "t2") == {"/workspace/f": b"x"}
