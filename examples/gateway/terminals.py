"""Routes for a turn that is a terminal."""

from quart import Blueprint
from quart.typing import ResponseReturnValue

import history
import jobs
from context import USER, gateway
from forms import Form, read_form
from gateway_client import errors
from gateway_client.gateway import Turn

routes = Blueprint("terminals", __name__, url_prefix="/threads/<thread_id>/terminals")

# Each open terminal's turn and id, by its thread and the name that its page chose.
opened: dict[tuple[str, str], tuple[Turn, str]] = {}


class SizeForm(Form):
    rows: int
    columns: int


class PositionForm(Form):
    client_id: str
    offset: int
    input_offset: int


@routes.post("/<name>")
async def run_terminal(thread_id: str, name: str) -> ResponseReturnValue:
    """The turn lasts as long as this request. Closing the page cancels it, which ends the bill."""
    size = await read_form(SizeForm)
    jobs.require_unreserved(thread_id)
    await history.add_thread(thread_id)
    async with gateway.turn(USER, thread_id, max_runtime_seconds=1800) as turn:
        terminal_id = (await turn.open_terminal(**size.model_dump())).terminal_id
        opened[thread_id, name] = (turn, terminal_id)
        try:
            ended = await turn.wait_terminal(terminal_id)
        finally:
            opened.pop((thread_id, name), None)
    result = turn.result
    outcome = {"files": result.files, "charge": result.charge, "problems": result.problems}
    return {"exit_code": ended and ended.exit_code} | outcome


@routes.post("/<name>/ticket")
async def terminal_ticket(thread_id: str, name: str) -> ResponseReturnValue:
    """The browser connects to the service itself, and never sees the signing secret."""
    position = await read_form(PositionForm)
    if (thread_id, name) not in opened:
        raise errors.TerminalNotFound("This thread has no such terminal open.")
    turn, terminal_id = opened[thread_id, name]
    return (await turn.terminal_ticket(terminal_id, **position.model_dump())).model_dump()
