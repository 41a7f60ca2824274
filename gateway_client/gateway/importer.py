"""Moves a thread's stored files into a workdir. All of it blocks.

The files are staged in a workdir that no thread has yet, and that the same key always finds again.
Each step looks at what is there before it acts, so starting over is how it resumes.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import sqlalchemy as sa

from gateway_client.client.blocking import SyncComputeClient
from gateway_client.client.handles import WorkdirRef
from gateway_client.contract import paths
from gateway_client.contract.errors import ChecksumMismatch, ExecServiceError
from gateway_client.contract.workdirs import HashedFile
from gateway_client.database import tables
from gateway_client.storage import live, records
from gateway_client.storage.contents import Contents, Spool
from gateway_client.storage.places import Scope, thread_key
from gateway_client.storage.records import FileRecord

_THREADS = 8
_ROUNDS = 3


@dataclass
class ImportReport:
    workdir_id: str | None = None
    """None after a dry run."""
    file_count: int = 0
    total_bytes: int = 0
    copied_count: int = 0
    """By this call, and not by one that was interrupted."""
    removed_count: int = 0
    """Objects. In a dry run, those that would be removed."""


@dataclass(frozen=True)
class Importer:
    contents: Contents
    client: SyncComputeClient
    scope: Scope
    say: Callable[[str], None] = lambda _: None

    def run(self, *, dry_run: bool = False, remove_objects: bool = False) -> ImportReport:
        database, report = self.contents.database, ImportReport()
        # A second importer would go on writing into a workdir that the first has made live.
        with database.alone(f"import:{self.scope.owner}:{self.scope.thread_id}"):
            report.workdir_id = database.run(live.workdir_of, self.scope)
            if report.workdir_id is None:
                database.run(live.require_at_rest, self.scope)
                stored = self._preview() if dry_run else self._move(report)
                report.file_count = len(stored)
                report.total_bytes = sum(each.size_bytes for each in stored)
            if remove_objects:
                report.removed_count = self._remove_objects(dry_run)
                if dry_run and not report.removed_count:
                    # A dry run imports nothing, so the files that it would have are counted.
                    report.removed_count = report.file_count
        return report

    def _preview(self) -> list[FileRecord]:
        for record in (stored := self._stored()):
            self.say(f"to copy: {record.logical_path} ({record.size_bytes} bytes)")
        return stored

    def _move(self, report: ImportReport) -> list[FileRecord]:
        database, scope = self.contents.database, self.scope
        staging = self.client.create_workdir(
            user_id=scope.owner,
            name=scope.thread_id,
            idempotency_key=thread_key(database.installation_id, scope, "import"),
        )
        # A file may be stored meanwhile. Activation then refuses, and the next round copies it.
        rounds_left = _ROUNDS
        while True:
            stored = self._stored()
            report.copied_count += self._stage(staging, stored)
            found = self._hashes(staging).values()
            copied = live.fingerprint((each.path, each.size, each.sha256) for each in found)
            if copied != live.fingerprint_of(stored):
                raise ChecksumMismatch(f"{staging.workdir_id} does not hold what was copied to it")
            self.say(f"checked: {copied}")
            try:
                report.workdir_id = database.run(
                    live.activate, scope, staging.workdir_id, copied, self.contents.clock()
                )
            except live.FilesChanged:
                if not (rounds_left := rounds_left - 1):
                    raise
            else:
                self.say(f"activated: {report.workdir_id}")
                return stored

    def _stage(self, staging: WorkdirRef, stored: list[FileRecord]) -> int:
        """Return how many files it copied."""
        present, wanted = self._hashes(staging), {each.logical_path for each in stored}
        folders = {folder for path in wanted for folder in paths.ancestors(path)}

        def top_of(path: str) -> str:
            """The highest place on its path with nothing wanted in it, so no empty folder stays."""
            return next((each for each in paths.ancestors(path)[1:] if each not in folders), path)

        outdated = {top_of(path) for path in present.keys() - wanted}
        for path in sorted(outdated):
            self.client.delete_workdir_file(staging, path, recursive=True)

        def copy(record: FileRecord) -> None:
            spool = Spool(record.size_bytes)
            with spool.file:
                try:
                    for chunk in self.contents.read(record):
                        spool.write(chunk)
                except ExecServiceError as error:
                    raise type(error)(f"{record.logical_path}: {error}") from None
                self.client.upload_workdir_file(staging, record.logical_path, spool.file)
            self.say(f"copied: {record.logical_path} ({record.size_bytes} bytes)")

        hashes = {path: each.sha256 for path, each in present.items()}
        missing = [each for each in stored if hashes.get(each.logical_path) != each.sha256]
        with ThreadPoolExecutor(_THREADS) as pool:
            return len(list(pool.map(copy, missing)))

    def _stored(self) -> list[FileRecord]:
        query = records.select(self.scope.condition, records.current(self.contents.clock()))
        return self.contents.find(query.order_by(tables.files.c.logical_path))

    def _hashes(self, workdir: WorkdirRef) -> dict[str, HashedFile]:
        found: list[HashedFile] = []
        while True:
            page = self.client.hash_workdir_files(workdir, offset=len(found))
            found += page.files
            if not page.truncated:
                return {each.path: each for each in found}

    def _remove_objects(self, dry_run: bool) -> int:
        """A row is `imported` only once its copy is live, so no file's only copy is removed."""
        contents, files = self.contents, tables.files
        is_spent = self.scope.condition & files.c.status.in_(["imported", "orphan"])
        count = len(contents.find(records.select(is_spent)))
        if not dry_run:
            doom = sa.update(files).where(is_spent).values(status="orphan")
            contents.database.run(lambda connection: connection.execute(doom))
            self.say(f"removing: {count} objects")
            contents.clean_up()
        return count
