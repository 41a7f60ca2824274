import contextlib
import socket
import threading
from urllib.parse import urlsplit

_UNAVAILABLE = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Relay:
    """Stands between a client and a real server, to inject faults."""

    def __init__(self, url):
        self._target = (urlsplit(url).hostname, urlsplit(url).port or 443)
        self._listening = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listening.getsockname()[1]}"
        self.refuse_requests_with = None
        """Answer 503 to a request that holds these bytes."""
        self.replies_to_lose = 0
        self.lose_reply_with = None
        self.connections = 0
        self._open = set()
        self._refuses = False
        self._flowing = threading.Event()
        self._flowing.set()

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listening.shutdown(socket.SHUT_RDWR)
        self._listening.close()

    def cut(self):
        for client in list(self._open):
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def refuse(self):
        self._refuses = True
        self.cut()

    def stall(self):
        """Connections stay open, and nothing passes."""
        self._flowing.clear()

    def restore(self):
        self._refuses = False
        self._flowing.set()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listening.accept()
                self.connections += 1
                if self._refuses:
                    client.close()
                else:
                    threading.Thread(target=self._serve, args=[client], daemon=True).start()

    def _serve(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(self._target) as server:
            self._open.add(client)
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(
                target=self._pass_replies, args=[server, client], daemon=True
            )
            replies.start()
            with contextlib.suppress(OSError):
                self._pass_requests(client, server)
            # If a socket were closed under that thread, a `recv` that a signal restarts would read
            # from whichever connection had the descriptor's number by then.
            with contextlib.suppress(OSError):
                server.shutdown(socket.SHUT_RDWR)
            replies.join()
        self._open.discard(client)

    def _pass_requests(self, client, server):
        is_refused = False
        while sent := client.recv(2**16):
            self._flowing.wait()
            if self.refuse_requests_with and self.refuse_requests_with in sent:
                is_refused = True
                client.sendall(_UNAVAILABLE)
            if not is_refused:
                server.sendall(sent)

    def _pass_replies(self, server, client):
        with contextlib.suppress(OSError):
            while reply := server.recv(2**16):
                self._flowing.wait()
                if self.replies_to_lose:
                    self.replies_to_lose -= 1
                    break
                if self.lose_reply_with and self.lose_reply_with in reply:
                    break
                client.sendall(reply)
        # Also after a reset, or the client would wait for ever on a connection that looks open.
        with contextlib.suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)
