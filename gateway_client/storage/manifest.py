"""The inputs of a turn. A file that cannot be given stops the turn; none is left out."""

import logging
from collections.abc import Mapping

from gateway_client.contract import paths
from gateway_client.contract.environments import MAX_INPUT_OBJECTS, InputObject
from gateway_client.contract.errors import (
    InputObjectCorrupt,
    InputObjectMissing,
    PayloadTooLarge,
)
from gateway_client.storage import records
from gateway_client.storage.contents import Contents
from gateway_client.storage.places import Scope
from gateway_client.storage.records import FileRecord

log = logging.getLogger(__name__)


def build(contents: Contents, scopes: Mapping[str, Scope]) -> list[InputObject]:
    """`scopes` has each tree by the folder where the sandbox is to see it."""
    placed: dict[str, FileRecord] = {}
    for folder, scope in scopes.items():
        query = records.select(scope.condition, records.current(contents.clock()))
        for record in contents.find(query.limit(MAX_INPUT_OBJECTS + 1)):
            placed[folder + record.logical_path.removeprefix(scope.root)] = record
    if len(placed) > MAX_INPUT_OBJECTS:
        raise PayloadTooLarge(
            f"{', '.join(scopes)} hold more than the {MAX_INPUT_OBJECTS} files that a turn can take"
        )
    sizes = contents.objects.sizes([record.object_key for record in placed.values()])
    for path, record in placed.items():
        if record.storage_backend == "local":
            raise InputObjectMissing(
                f"{path} is still in local storage; run exec-gateway move-local"
            )
        if record.object_key not in sizes:
            raise InputObjectMissing(f"{path}: its object {record.object_key} is not in the store")
        if (size := sizes[record.object_key]) != record.size_bytes:
            raise InputObjectCorrupt(
                f"{path}: its object has {size} bytes, not {record.size_bytes}"
            )
    log.info("a manifest of %d files, %d bytes", len(placed), sum(sizes.values()))
    return [
        InputObject(
            file_id=record.file_id,
            object_key=record.object_key,
            sha256=record.sha256,
            size_bytes=record.size_bytes,
            mount_path=path,
            read_only=paths.is_within(path, paths.READ_ONLY_ROOTS),
        )
        for path, record in sorted(placed.items())
    ]
