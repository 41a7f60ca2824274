"""An environment that is made when it is first needed, and so is not billed if it never is."""

import secrets
import threading
from collections.abc import Callable, Sequence
from typing import Unpack

from gateway_client.client.blocking import SyncComputeClient
from gateway_client.client.compute import CreateOptions
from gateway_client.client.handles import EnvironmentRef
from gateway_client.contract.environments import InputObject
from gateway_client.contract.errors import EnvironmentNotRunning


class LazyEnvironment:
    """Its methods block, and threads may share it."""

    def __init__(
        self,
        client: SyncComputeClient,
        user_id: str,
        thread_id: str,
        *,
        input_objects: Sequence[InputObject] = (),
        idempotency_key: str | None = None,
        before_create: Callable[[], None] = lambda: None,
        **options: Unpack[CreateOptions],
    ) -> None:
        self.client = client
        self.key = idempotency_key or secrets.token_hex(16)
        self._owner = {"user_id": user_id, "thread_id": thread_id}
        self._inputs = input_objects
        self._options = options
        self._before_create = before_create
        self._lock = threading.Lock()
        self._is_closed = False
        self.made: EnvironmentRef | None = None
        self.was_asked_for = False
        """The service may then have one, even if no answer came."""
        self.outages = 0
        """Calls that found compute unavailable, as counted by whoever made them."""

    def get(self) -> EnvironmentRef:
        with self._lock:
            if self._is_closed:
                raise EnvironmentNotRunning("this turn's environment has ended")
            if self.made is None:
                self._before_create()
                self.was_asked_for = True
                self.made = self.client.create_environment(
                    user_id=self._owner["user_id"],
                    thread_id=self._owner["thread_id"],
                    input_objects=self._inputs,
                    idempotency_key=self.key,
                    **self._options,
                )
            return self.made

    def close(self) -> EnvironmentRef | None:
        """Wait for a create that is under way, and allow no other."""
        self._is_closed = True
        with self._lock:
            return self.made
