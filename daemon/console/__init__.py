"""Serves the operator's page. Its files hold no data: all of that comes from the admin API."""

from importlib.resources import files

import quart

from gateway_client.contract.errors import NotFound

_TYPES = {"css": "text/css", "html": "text/html", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # No other host, no framing, and no way for a script to turn a string into markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self';"
    " img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none';"
    " frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def console_routes() -> quart.Blueprint:
    """The files are read now, so that an upgrade on disk does not reach a daemon that is older."""
    contents = {each.name: each.read_bytes() for each in (files(__name__) / "page").iterdir()}
    routes = quart.Blueprint("console", __name__)

    def respond(name: str) -> quart.Response:
        kind = _TYPES[name.rpartition(".")[2]]
        return quart.Response(contents[name], headers=_HEADERS, mimetype=kind)

    @routes.get("/console")
    async def page() -> quart.Response:
        return respond("index.html")

    @routes.get("/console/")
    async def page_with_slash() -> quart.Response:
        """The page's addresses are relative, and would lead nowhere from here."""
        return quart.Response(b"", 308, {"Location": "../console"})

    @routes.get("/console/<name>")
    async def asset(name: str) -> quart.Response:
        if name not in contents or name == "index.html":
            raise NotFound("the console has no such file")
        return respond(name)

    return routes
