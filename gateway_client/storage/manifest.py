"""Lists the inputs of a turn. A file that is unavailable stops the turn; none is left out."""

import logging
from collections.abc import Iterable, Mapping

import sqlalchemy as sa

from gateway_client.contract import errors, paths
from gateway_client.contract.environments import MAX_INPUT_OBJECTS, InputArchive, InputObject
from gateway_client.database.tables import files
from gateway_client.storage import archives, records
from gateway_client.storage.contents import Contents
from gateway_client.storage.records import FileRecord
from gateway_client.storage.scopes import Scope

log = logging.getLogger(__name__)


def build(contents: Contents, scopes: Mapping[str, Scope]) -> list[InputObject]:
    """List the files of several trees as inputs. `scopes` maps sandbox folders to trees."""
    placed: dict[str, FileRecord] = {}
    for folder, scope in scopes.items():
        query = records.select(scope.condition, records.current(contents.clock()))
        for record in contents.find(query.limit(MAX_INPUT_OBJECTS + 1)):
            placed[folder + record.logical_path.removeprefix(scope.root)] = record
    if len(placed) > MAX_INPUT_OBJECTS:
        raise errors.PayloadTooLarge(
            f"{', '.join(scopes)} hold more than the {MAX_INPUT_OBJECTS} files that a turn can"
            " take; delete some"
        )
    sizes = contents.objects.sizes([record.object_key for record in placed.values()])
    for path, record in placed.items():
        _require_moved(record, path)
        if record.object_key not in sizes:
            raise errors.InputObjectMissing(
                f"{path}: its object {record.object_key} is not in the store, or may not be read"
            )
        if (size := sizes[record.object_key]) != record.size_bytes:
            raise errors.InputObjectCorrupt(
                f"{path}: its object has {size} bytes, not {record.size_bytes}"
            )
    log.info("a manifest of %d files, %d bytes", len(placed), sum(sizes.values()))
    originals = original_paths(placed)
    return [
        InputObject(
            file_id=record.file_id,
            object_key=record.object_key,
            sha256=record.sha256,
            size_bytes=record.size_bytes,
            mount_path=path,
            read_only=paths.is_within(path, paths.READ_ONLY_ROOTS),
            executable=bool(record.mode & 0o100),
            mode=record.mode,
            modified_us=record.modified_us,
            original_path=originals.get(path),
        )
        for path, record in sorted(placed.items())
    ]


def file_ids(contents: Contents, scopes: Mapping[str, Scope]) -> dict[str, str]:
    """Map the paths of the inputs that `build` lists to their ids."""
    found, columns = {}, sa.select(files.c.logical_path, files.c.file_id)
    for folder, scope in scopes.items():
        query = columns.where(scope.condition, records.current(contents.clock()))
        for row in contents.database.read(query):
            found[folder + row["logical_path"].removeprefix(scope.root)] = row["file_id"]
    return found


def archives_of(contents: Contents, scopes: Iterable[Scope]) -> list[InputArchive]:
    """List the trees' current workspace archives as inputs."""
    stored = list(filter(None, (archives.current(contents, scope) for scope in scopes)))
    for record in stored:
        _require_moved(record, f"the archive of {record.logical_path}")
    return [
        InputArchive(
            root=record.logical_path,
            object_key=record.object_key,
            sha256=record.sha256,
            size_bytes=record.size_bytes,
            file_id=record.file_id,
        )
        for record in stored
    ]


def _require_moved(record: FileRecord, name: str) -> None:
    if record.storage_backend == "local":
        raise errors.InputObjectMissing(
            f"{name} is still in local storage; run exec-gateway move-local"
        )


def original_paths(placed: Mapping[str, FileRecord]) -> dict[str, str]:
    """Map files to their exact original paths, unless another file is now in the way."""
    wanted = {
        path: record.original_path
        for path, record in placed.items()
        if record.original_path and path == record.logical_path
    }
    # A file that is refused stays at its logical path, where it may be in another's way.
    while wanted:
        taken = placed.keys() - wanted.keys()
        folders = {folder for path in taken for folder in paths.ancestors(path)}
        granted = {}
        for path, original_path in sorted(wanted.items()):
            real = paths.unquote(original_path)
            above = paths.ancestors(real)
            if real not in taken and real not in folders and taken.isdisjoint(above):
                granted[path] = original_path
                taken.add(real)
                folders.update(above)
        if granted == wanted:
            break
        wanted = granted
    return wanted
