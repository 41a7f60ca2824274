"""A small web Gateway: upload files, run a turn, download the results, see the balance.

It has one user and no login, so it listens only on loopback. `scripts/example-gateway` starts it.
"""

import os
from collections.abc import AsyncIterator
from dataclasses import asdict
from urllib.parse import quote

from quart import Quart, Response, request
from quart.typing import ResponseReturnValue

from gateway_client import ExecServiceError, errors
from gateway_client.gateway import AdminRoutes, Gateway

USER = "demo"

gateway = Gateway.from_env()
app = Quart(__name__, static_folder="page", static_url_path="")
app.asgi_app = AdminRoutes(app.asgi_app, gateway)
app.config.update(
    MAX_CONTENT_LENGTH=gateway.settings.storage_max_file_size_bytes,
    RESPONSE_TIMEOUT=None,
)


@app.while_serving
async def lifespan() -> AsyncIterator[None]:
    async with gateway.lifespan():
        await gateway.billing.change_plan(USER, "pro")
        yield


@app.before_request
async def refuse_other_sites() -> None:
    """Any site can point a name of its own at loopback."""
    if request.host.partition(":")[0] not in ("127.0.0.1", "localhost"):
        raise errors.InvalidRequest("this example answers only to localhost")


@app.errorhandler(ExecServiceError)
async def explain(error: ExecServiceError) -> ResponseReturnValue:
    return {"error": error.message, "code": error.code}, error.status


@app.get("/")
async def page() -> Response:
    return await app.send_static_file("index.html")


@app.put("/threads/<thread_id>/files/<path:path>")
async def upload(thread_id: str, path: str) -> ResponseReturnValue:
    return asdict(await gateway.storage.put_file(USER, path, request.body, thread_id=thread_id))


@app.get("/threads/<thread_id>/files")
async def list_files(thread_id: str) -> ResponseReturnValue:
    return {"files": await gateway.storage.list_files(USER, thread_id)}


@app.get("/files/<file_id>")
async def download(file_id: str) -> ResponseReturnValue:
    """Always as an attachment: a page that user code made must not run on this origin."""
    record = await gateway.storage.get_file(file_id, USER)
    name = quote(record.logical_path.rpartition("/")[2])
    headers = {
        "Content-Disposition": f"attachment; filename*=UTF-8''{name}",
        "Content-Length": str(record.size_bytes),
    }
    content = await gateway.storage.open_read(file_id, USER)
    return Response(content, headers=headers, mimetype="application/octet-stream")


@app.post("/threads/<thread_id>/turns")
async def run_turn(thread_id: str) -> ResponseReturnValue:
    body = await request.get_json(silent=True)
    if not isinstance(body, dict) or not isinstance(body.get("command"), str):
        raise errors.InvalidRequest('send JSON such as {"command": "ls"}')
    async with gateway.turn(USER, thread_id, max_runtime_seconds=600) as turn:
        ran = await turn.execute(body["command"])
    result = turn.result
    outcome = {"files": result.files, "charge": result.charge, "problems": result.problems}
    return ran.model_dump(include={"stdout", "stderr", "exit_code"}) | outcome


@app.get("/balance")
async def balance() -> ResponseReturnValue:
    return asdict(await gateway.billing.account(USER))


@app.get("/metrics")
async def metrics() -> Response:
    return Response(gateway.counters.prometheus_text(), mimetype="text/plain")


if __name__ == "__main__":
    app.run("127.0.0.1", int(os.environ.get("PORT", 8000)), use_reloader=False)
