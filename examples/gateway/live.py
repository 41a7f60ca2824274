"""Routes for a live thread. Its files are in a workdir, so they show as they are written."""

import os
from collections.abc import AsyncIterator
from dataclasses import asdict
from tempfile import TemporaryDirectory

import anyio
from quart import Blueprint, request
from quart.typing import ResponseReturnValue

import history
from context import USER, gateway
from files import attachment
from forms import Form, read_form
from gateway_client import WorkdirRef, errors

routes = Blueprint("live", __name__, url_prefix="/threads/<thread_id>/live")


@routes.post("")
async def make_live(thread_id: str) -> ResponseReturnValue:
    await read_form(Form)
    await history.add_thread(thread_id)
    return asdict(await gateway.workdirs.import_thread(USER, thread_id))


@routes.get("/folder")
async def list_folder(thread_id: str) -> ResponseReturnValue:
    after = request.args.get("after", "")
    listing = await gateway.compute.list_workdir_files(*await _locate(thread_id), after=after)
    return listing.model_dump(mode="json")


@routes.get("/preview")
async def preview(thread_id: str) -> ResponseReturnValue:
    shown = await gateway.compute.preview_workdir_file(*await _locate(thread_id))
    return shown.model_dump(mode="json")


@routes.get("/file")
async def download(thread_id: str) -> ResponseReturnValue:
    workdir, path = await _locate(thread_id)
    with TemporaryDirectory() as folder:
        await gateway.compute.save_workdir_file(workdir, path, f"{folder}/copy")
        size = os.stat(f"{folder}/copy").st_size
        copy = await anyio.open_file(f"{folder}/copy", "rb")

    async def content() -> AsyncIterator[bytes]:
        async with copy:
            while block := await copy.read(2**20):
                yield block

    return attachment(path, size, content())


@routes.delete("/file")
async def delete(thread_id: str) -> ResponseReturnValue:
    await gateway.compute.delete_workdir_file(*await _locate(thread_id))
    return {}


async def _locate(thread_id: str) -> tuple[WorkdirRef, str]:
    if workdir := await gateway.workdirs.find(USER, thread_id):
        return workdir, request.args.get("path", "/workspace")
    raise errors.WorkdirNotFound("This thread is not live.")
