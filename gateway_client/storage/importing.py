"""Brings an existing data folder into storage. It changes nothing in that folder."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gateway_client.contract.errors import InvalidRequest
from gateway_client.contract.paths import GLOBAL
from gateway_client.database.tables import files
from gateway_client.storage import folders, records, tree
from gateway_client.storage.contents import Contents
from gateway_client.storage.folders import Found
from gateway_client.storage.places import Scope, storable


@dataclass(frozen=True)
class Item:
    found: Found
    scope: Scope | None = None
    """None for what cannot be imported."""
    logical_path: str = ""


def plan(root: Path) -> Iterator[Item]:
    """USER/THREAD/... and USER/threads/THREAD/... are a thread's files.

    USER/__global__/..., and files directly in USER, are global.
    """
    for found in folders.files_in(root):
        try:
            yield Item(found) if found.fault else _place(found, found.path.relative_to(root).parts)
        except InvalidRequest as error:
            yield Item(Found(found.path, found.size, error.message))


def bring_in(contents: Contents, item: Item) -> str:
    """Return what became of it. Content imported before is passed over, even if deleted since."""
    assert item.scope
    path = item.logical_path
    with folders.spooled(contents, item.found) as spool:
        sha256 = spool.digest.hexdigest()
        query = records.select(
            item.scope.condition,
            files.c.sha256 == sha256,
            files.c.source == "import",
            files.c.version > 0,
        )
        if any(path == (each.conflict_of or each.logical_path) for each in contents.find(query)):
            return "already imported"
        new = contents.describe(item.scope, path, "import", sha256, spool.size)
        stored = contents.store(tree.Change(new), spool, overwrite=False)
    return "kept as a conflict copy" if stored.conflict_of else "imported"


def _place(found: Found, parts: tuple[str, ...]) -> Item:
    match parts:
        case (user, name):
            scope, inner = Scope(user), [name]
        case (user, folder, *inner) if f"/{folder}" == GLOBAL:
            scope = Scope(user)
        case (user, "threads", thread, *inner) if inner:
            scope = Scope(user, thread)
        case (user, thread, *inner):
            scope = Scope(user, thread)
        case _:
            raise InvalidRequest("it is in no user's folder")
    return Item(found, scope, storable("/".join([scope.root, *inner])))
