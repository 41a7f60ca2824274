"""A user of E2B's API. It has no idempotency keys, so only harmless calls are repeated."""

import base64
import contextlib

import httpx

from daemon.api.e2b import wire
from daemon.api.e2b.names import environment_id_of, sandbox_id_of
from gateway_client import EnvironmentRef, errors
from gateway_client.contract import tokens
from tests.chaos.workload import User

_LIFETIME = {"timeout": 600}


class E2bUser(User):
    def __init__(self, name, seed, service):
        super().__init__(name, seed, service, [])
        self._weights = {self._write: 4, self._command: 4, self._pause: 1}
        # A key's default minutes do not last through the soak.
        grant = tokens.make_grant(
            86_400, kind="e2b", user_id=name, thread_id="t", max_minutes=10**6
        )
        headers = {"X-API-Key": tokens.mint(service.secret, grant)}
        self._http = httpx.Client(base_url=f"{service.url}/e2b", headers=headers, timeout=120)
        self._access = {}

    def work(self, *arguments):
        with self._http:
            super().work(*arguments)

    def _send(self, method, path, accepted=(), **options):
        try:
            answer = self._http.request(method, path, **options)
        except httpx.TransportError as error:
            raise errors.ComputeUnavailable(repr(error)) from error
        if answer.is_success or answer.status_code in accepted:
            return answer
        if answer.status_code in (404, 502):
            raise errors.EnvironmentNotRunning(answer.text)
        assert answer.is_server_error, answer.text
        raise errors.ComputeUnavailable(answer.text)

    def _create(self):
        key = self._key()

        def find_or_create():
            """An earlier attempt may have succeeded without an answer."""
            for each in self._send("GET", "/v2/sandboxes", params={"metadata": f"k={key}"}).json():
                return self._send("GET", f"/sandboxes/{each['sandboxID']}")
            return self._send("POST", "/v2/sandboxes", json={"metadata": {"k": key}, **_LIFETIME})

        sandbox = self._retry(find_or_create).json()
        self._access = {
            "E2b-Sandbox-Id": sandbox["sandboxID"],
            "X-Access-Token": sandbox["envdAccessToken"],
        }
        return EnvironmentRef(environment_id_of(sandbox["sandboxID"]), self.name, "t")

    def _destroy(self, environment):
        def kill():
            self._send("DELETE", _path_of(environment), accepted=[404, 500])
            if self._client.get_environment_status(environment).state in ("RUNNING", "PAUSED"):
                raise errors.ComputeUnavailable("it was not killed")

        self._retry(kill)
        # E2B's API does not say what was stored.
        return super()._destroy(environment)

    def _upload(self, environment, path, content):
        options = {"params": {"path": path}, "headers": self._access, "content": content}
        self._retry(self._send, "POST", "/files", **options)

    def _command(self, job):
        key, events = self._key(), []
        process = {"cmd": "/bin/bash", "args": ["-l", "-c", self._script(key)]}
        options = {"content": wire.frame({"process": process})}
        options["headers"] = self._access | {"Content-Type": wire.STREAM_TYPE.decode()}
        with contextlib.suppress(errors.ComputeUnavailable):
            events = list(_events(self._send("POST", "/process.Process/Start", **options).content))
        if any("end" in each for each in events) and not job.was_killed:
            parts = (each["data"].get("stdout", "") for each in events if "data" in each)
            assert b"".join(map(base64.b64decode, parts)) == f"{key}\n".encode()
            job.acknowledged.append(key)
        else:
            job.unanswered.add(key)
            self.retries += 1

    def _pause(self, job):
        path = _path_of(job.environment)
        self._retry(self._send, "POST", f"{path}/pause", accepted=[409])
        self._stay_paused(job)
        self._retry(self._send, "POST", f"{path}/connect", json=_LIFETIME)


def _path_of(environment):
    return f"/sandboxes/{sandbox_id_of(environment.environment_id)}"


def _events(content):
    """Each message of the stream has a byte of flags, and its length. The last is no event."""
    while content[:1] == b"\0":
        end = 5 + int.from_bytes(content[1:5], "big")
        [message], content = wire.unframe(content[:end]), content[end:]
        yield message["event"]
