"""A small web Gateway. docs/example-gateway.md describes it, and names the job of each file.

It has one user and no login, so it listens only on loopback. `scripts/example-gateway` starts it.
"""

import os
from collections.abc import AsyncGenerator

from quart import Quart, Response, request
from quart.typing import ResponseReturnValue
from werkzeug.exceptions import HTTPException

import account
import files
import history
import jobs
import live
import terminals
import threads
import turns
from context import USER, gateway
from forms import check_thread_name
from gateway_client import ExecServiceError, errors
from gateway_client.gateway import AdminRoutes

_MAX_FILE_BYTES = gateway.settings.storage_max_file_size_bytes
_HTTP_ERRORS = {
    404: "This Gateway has nothing at that address.",
    413: f"It is larger than the limit of {_MAX_FILE_BYTES:,} bytes.",
    500: "The Gateway has a fault. Its log has the details.",
}

app = Quart(__name__, static_folder="page", static_url_path="")
app.asgi_app = AdminRoutes(app.asgi_app, gateway)  # type: ignore[method-assign]
app.config.update(
    MAX_CONTENT_LENGTH=_MAX_FILE_BYTES, RESPONSE_TIMEOUT=None, SEND_FILE_MAX_AGE_DEFAULT=0
)
for part in (account, files, live, terminals, threads, turns):
    app.register_blueprint(part.routes)


@app.while_serving
async def lifespan() -> AsyncGenerator[None, None]:
    async with gateway.lifespan(), jobs.lifespan():
        await history.create_tables()
        await gateway.billing.change_plan(USER, "pro")
        yield


@app.before_request
async def check_address() -> None:
    # Any site can point a name of its own at loopback.
    if request.host.partition(":")[0] not in ("127.0.0.1", "localhost"):
        raise errors.InvalidRequest("This example answers only to localhost.")
    if thread_id := (request.view_args or {}).get("thread_id"):
        check_thread_name(thread_id)


@app.after_request
async def add_headers(response: Response) -> Response:
    # A preview, whose frame may run script, must not be able to load this page into it.
    response.headers.setdefault("Content-Security-Policy", "frame-ancestors 'none'")
    response.headers["Cross-Origin-Resource-Policy"] = "same-origin"
    response.headers["X-Content-Type-Options"] = "nosniff"
    # A refusal may leave the body unread, and Hypercorn then drops the connection unannounced.
    if response.status_code >= 400:
        response.headers["Connection"] = "close"
    return response


@app.errorhandler(ExecServiceError)
async def explain(error: ExecServiceError) -> ResponseReturnValue:
    return {"error": error.message, "code": error.code}, error.status


@app.errorhandler(HTTPException)
async def explain_http(error: HTTPException) -> ResponseReturnValue:
    status = error.code or 500
    message = _HTTP_ERRORS.get(status, error.description)
    return {"error": message, "code": type(error).__name__}, status


@app.get("/")
async def page() -> Response:
    return await app.send_static_file("index.html")


@app.get("/metrics")
async def metrics() -> Response:
    return Response(gateway.counters.prometheus_text(), mimetype="text/plain")


if __name__ == "__main__":
    app.run("127.0.0.1", int(os.environ.get("PORT", 8000)), use_reloader=False)
