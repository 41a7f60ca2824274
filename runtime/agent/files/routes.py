"""The agent's operations on files. A sandbox that only runs commands never loads their code."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from runtime.agent.disk import Disk
from runtime.agent.files import entries, outputs, removal, reshaping, search, tools, transfers
from runtime.agent.loop import Loop
from runtime.agent.processes import Processes
from runtime.agent.records import RunOnce
from runtime.protocol import files
from runtime.protocol.messages import Route


def file_routes(
    loop: Loop, disk: Disk, children: Processes, once: RunOnce, as_user: Callable[[Route], Route]
) -> list[Route]:
    """Return a route for each of `files.IN_AGENT`. `as_user` wraps those that act for a user."""
    file_tools, find = tools.Files(loop, disk), partial(search.in_child, loop, children)
    reshaper = reshaping.Reshaping(loop, disk)
    transfer = transfers.Transfers(loop, disk, once)
    for_users = [
        files.ReadLines.handled_by(file_tools.read_lines),
        files.ReadBytes.handled_by(file_tools.read_bytes),
        files.WriteFile.handled_by(file_tools.write),
        files.EditFile.handled_by(file_tools.edit),
        files.ListFolder.handled_by(file_tools.list_folder),
        files.DescribeEntries.handled_by(partial(entries.describe, loop)),
        files.MakeFolder.handled_by(entries.make_folder),
        files.SetAttributes.handled_by(entries.set_attributes),
        files.GlobFiles.handled_by(find),
        files.GrepFiles.handled_by(find),
        files.DeleteFile.handled_by(reshaper.delete),
        files.MoveFile.handled_by(reshaper.move),
        files.DescribeFile.handled_by(transfer.describe),
        files.Download.handled_by(transfer.download),
        files.Upload.handled_by(transfer.upload),
        files.UnpackArchive.handled_by(transfer.unpack_archive),
        files.LinkInput.handled_by(transfer.link_input),
        files.RemoveInput.handled_by(partial(removal.remove_input, loop)),
    ]
    return [*map(as_user, for_users), *outputs.Outputs(loop).routes()]
