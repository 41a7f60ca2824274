"""Tells systemd that the daemon is ready, that its event loop still turns, and that it stops."""

import contextlib
import math
import os
import socket
from collections.abc import Mapping

import trio


async def notify_systemd(environ: Mapping[str, str] = os.environ) -> None:
    address = environ.get("NOTIFY_SOCKET")
    if not address:
        return
    is_watched = environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
    seconds = int(environ.get("WATCHDOG_USEC", 0)) / 1e6 if is_watched else 0
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as systemd:

        def send(message: bytes) -> None:
            with contextlib.suppress(BlockingIOError, ConnectionError, FileNotFoundError):
                systemd.sendto(message, "\0" + address[1:] if address[0] == "@" else address)

        send(b"READY=1")
        try:
            while True:
                await trio.sleep(seconds / 3 or math.inf)
                send(b"WATCHDOG=1")
        finally:
            send(b"STOPPING=1")
