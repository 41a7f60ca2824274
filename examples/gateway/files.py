"""Routes for stored files: a thread's, and those in /__global__, which all threads share."""

import codecs
import mimetypes
from collections.abc import AsyncIterator
from dataclasses import asdict
from tempfile import TemporaryFile
from urllib.parse import quote

from quart import Blueprint, Response, request
from quart.typing import ResponseReturnValue

import history
from context import USER, gateway

routes = Blueprint("files", __name__)

_PAGE = 500
_PREVIEW_BYTES = 2**14


def attachment(path: str, size: int, content: AsyncIterator[bytes]) -> Response:
    """Never inline: a page that user code made must not run on this origin.

    An image keeps its type for <img>, where not even an SVG runs script.
    """
    kind = mimetypes.guess_type(path)[0] or ""
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(path.rpartition('/')[2])}",
        "Content-Length": str(size),
        "Content-Security-Policy": "sandbox",
    }
    mimetype = kind if kind.startswith("image/") else "application/octet-stream"
    return Response(content, headers=headers, mimetype=mimetype)


@routes.put("/global/files/<path:path>")
@routes.put("/threads/<thread_id>/files/<path:path>")
async def upload(path: str, thread_id: str | None = None) -> ResponseReturnValue:
    if thread_id and (workdir := await gateway.workdirs.find(USER, thread_id)):
        with TemporaryFile() as file:
            async for chunk in request.body:
                file.write(chunk)
            return dict(
                await gateway.compute.upload_workdir_file(workdir, f"/workspace/{path}", file)
            )
    record = await gateway.storage.put_file(USER, path, request.body, thread_id=thread_id)
    if thread_id:
        await history.add_thread(thread_id)
    return asdict(record)


@routes.get("/global/files")
@routes.get("/threads/<thread_id>/files")
async def list_files(thread_id: str | None = None) -> ResponseReturnValue:
    """One page. If there are more, pass `next` as `after`."""
    after = request.args.get("after", "")
    found = await gateway.storage.list_files(USER, thread_id, after=after, limit=_PAGE + 1)
    return {
        "files": found[:_PAGE],
        "next": found[_PAGE - 1].logical_path if len(found) > _PAGE else None,
        "live": bool(thread_id and await gateway.workdirs.find(USER, thread_id)),
    }


@routes.get("/files/<file_id>")
async def download(file_id: str) -> ResponseReturnValue:
    record = await gateway.storage.get_file(file_id, USER)
    content = await gateway.storage.open_read(file_id, USER)
    return attachment(record.logical_path, record.size_bytes, content)


@routes.get("/files/<file_id>/preview")
async def preview(file_id: str) -> ResponseReturnValue:
    """The file's beginning, or null if that is not text."""
    size = (await gateway.storage.get_file(file_id, USER)).size_bytes
    start = (await anext(await gateway.storage.open_read(file_id, USER), b""))[:_PREVIEW_BYTES]
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(start, final=len(start) == size)
    except UnicodeDecodeError:
        return {"content": None, "truncated": False}
    return {"content": text, "truncated": len(start) < size}


@routes.delete("/files/<file_id>")
async def delete(file_id: str) -> ResponseReturnValue:
    await gateway.storage.delete_file(file_id, USER)
    return {}
