"""Routes that begin a turn, follow it, stop it, and finish one whose results were past a limit."""

from functools import partial

from pydantic import Field
from quart import Blueprint
from quart.typing import ResponseReturnValue

import commands
import history
import jobs
from context import USER, gateway
from forms import Form, read_form
from gateway_client import errors
from records import reword

routes = Blueprint("turns", __name__, url_prefix="/threads/<thread_id>")


class PreviewForm(Form):
    port: int = Field(ge=1, le=65535, description="A port is a whole number from 1 to 65535.")


class FinishForm(Form):
    """Options of `destroy_environment`."""

    output_paths: list[str] = Field(
        [], min_length=1, description="Name at least one path to store."
    )
    allow_partial: bool = False
    persist_outputs: bool = True


@routes.post("/turns")
async def run_turn(thread_id: str) -> ResponseReturnValue:
    form = await read_form(commands.CommandForm)
    job = await jobs.start(thread_id, form.command, partial(commands.run, form))
    if form.wait:
        await job.ended.wait()
    return job.record.model_dump(mode="json"), 200 if form.wait else 202


@routes.get("/turns")
async def list_turns(thread_id: str) -> ResponseReturnValue:
    return {"turn_ids": await history.turn_ids(thread_id), "busy": thread_id in jobs.running}


@routes.get("/turns/<turn_id>")
async def get_turn(thread_id: str, turn_id: str) -> ResponseReturnValue:
    if (job := jobs.running.get(thread_id)) and job.record.turn_id == turn_id:
        return job.record.model_dump(mode="json")
    if not turn_id.isalnum() or not (record := await history.load(thread_id, turn_id)):
        raise errors.NotFound("This thread has no such turn.")
    if record.state != "ended":
        record.state, record.outcome = "ended", jobs.INTERRUPTED
    return record.model_dump(mode="json")


@routes.post("/turns/<turn_id>/stop")
async def stop_turn(thread_id: str, turn_id: str) -> ResponseReturnValue:
    await read_form(Form)
    job = jobs.running.get(thread_id)
    if job and job.record.turn_id == turn_id and job.record.can_stop:
        await job.stop()
    return {}


@routes.post("/turns/<turn_id>/preview")
async def preview_port(thread_id: str, turn_id: str) -> ResponseReturnValue:
    form, job = await read_form(PreviewForm), jobs.running.get(thread_id)
    if not (job and job.turn and job.record.turn_id == turn_id and job.record.state == "running"):
        raise errors.Conflict("A preview works only while its turn is running.")
    url = (await job.turn.expose_port(form.port)).url
    if job.record.state == "running":
        job.record.preview_url = url
    return {"url": url}


@routes.get("/kept")
async def list_kept(thread_id: str) -> ResponseReturnValue:
    kept = [
        {"environment_id": each.environment_id, "reason": reword(each.artifact_upload_error or "")}
        for each in await gateway.kept_turns(USER)
        if each.thread_id == thread_id
    ]
    return {"kept": kept}


@routes.post("/kept/<environment_id>")
async def finish_kept(thread_id: str, environment_id: str) -> ResponseReturnValue:
    form = await read_form(FinishForm)
    if environment_id not in [each.environment_id for each in await gateway.kept_turns(USER)]:
        raise errors.NotFound("These results are no longer waiting.")

    async def finish(job: jobs.Job) -> None:
        job.record.state = "saving"
        options = form.model_dump(exclude_unset=True)
        job.record.add_result(await gateway.finish_turn(USER, thread_id, environment_id, **options))
        job.record.outcome = "Done, with warnings." if job.record.problems else "Done."

    title = f"{'Store' if form.persist_outputs else 'Discard'} the results that were waiting"
    return (await jobs.start(thread_id, title, finish)).record.model_dump(mode="json"), 202
