"""The example Gateway, as a process."""

import contextlib
import subprocess
import sys

import httpx

from tests.harness.installs import CHECKOUT
from tests.harness.waiting import free_port, wait_for

FOLDER = CHECKOUT / "examples/gateway"


@contextlib.contextmanager
def serve_example(command, variables, port=None):
    """Start it, by default on a free port, and yield a client once it answers."""
    port = port or free_port()
    with (
        subprocess.Popen(command, env=variables | {"PORT": str(port)}) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as http,
    ):

        def is_up():
            assert process.poll() is None
            with contextlib.suppress(httpx.TransportError):
                return http.get("/").is_success

        try:
            wait_for(is_up, "the example", 120)
            yield http
        finally:
            process.terminate()


class Example:
    """The example on a service of the test's. It keeps its port when it is started again."""

    def __init__(self, variables):
        self._variables = variables | {"GATEWAY_PRICING_FILE": str(FOLDER / "pricing.json")}
        self._port, self._running = free_port(), contextlib.ExitStack()
        self.url = f"http://127.0.0.1:{self._port}/"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        served = serve_example([sys.executable, FOLDER / "app.py"], self._variables, self._port)
        self.http = self._running.enter_context(served)

    def stop(self):
        self._running.close()
