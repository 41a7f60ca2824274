"""Refuses a call at once when its user, or everyone together, asks for too much.

Only calls whose sender is proved count, so a stranger cannot use up anyone's share.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import trio
from prometheus_client import Counter
from pydantic import Field

from gateway_client.contract import errors, tools
from runtime.settings import Settings

# A user whose calls fill their share must still be able to end them.
_FREEING = {each.name for each in (tools.DESTROY_ENVIRONMENT, tools.END_RUN, tools.CANCEL_COMMAND)}
_SWEEP_FROM_USERS = 1000
_CROWD = 4
_REFUSALS = Counter("exec_service_throttled_calls", "Calls refused for load.", ["limit"])


class ThrottleSettings(Settings):
    user_calls_per_second: float = Field(default=1000, ge=1)
    """A user may save up one second's worth. Past that, a call gets 429."""
    user_calls_in_flight: int = Field(default=256, ge=1)
    """Those that wait for a command count too. Past it, a call gets 429."""
    calls_in_flight: int = Field(default=2048, ge=1)
    """Of all users together. Past it, a call gets 503."""


@dataclass
class _Share:
    credit: float
    counted_at: float
    in_flight: int = 0


class Throttle:
    def __init__(self, settings: ThrottleSettings) -> None:
        self._settings = settings
        self._shares: dict[str, _Share] = {}
        self._sweep_at = _SWEEP_FROM_USERS
        self._in_flight = 0
        self._beginning = trio.StrictFIFOLock()

    @contextlib.contextmanager
    def admitted(self, user_id: str, tool_name: str) -> Iterator[None]:
        share = self._share(user_id)
        if refusal := self._refusal(share, tool_name in _FREEING):
            limit, kind = refusal
            _REFUSALS.labels(limit).inc()
            value = getattr(self._settings, limit)
            raise kind(f"past throttle.{limit}, which is {value:g}; nothing was done")
        share.credit -= 1
        share.in_flight += 1
        self._in_flight += 1
        try:
            yield
        finally:
            share.in_flight -= 1
            self._in_flight -= 1

    async def pace(self) -> None:
        """In a crowd, one call begins in each turn of the scheduler.

        Otherwise a turn would begin them all, and a probe or an answer would wait for every one.
        """
        if self._in_flight > _CROWD:
            async with self._beginning:
                pass

    def _refusal(
        self, share: _Share, is_freeing: bool
    ) -> tuple[str, type[errors.ExecServiceError]] | None:
        if share.credit < 1:
            return "user_calls_per_second", errors.TooManyCalls
        if is_freeing:
            return None
        if share.in_flight >= self._settings.user_calls_in_flight:
            return "user_calls_in_flight", errors.TooManyCalls
        if self._in_flight >= self._settings.calls_in_flight:
            return "calls_in_flight", errors.Overloaded
        return None

    def _share(self, user_id: str) -> _Share:
        now, rate = trio.current_time(), self._settings.user_calls_per_second
        if len(self._shares) >= self._sweep_at:
            # After a second at rest, a share is as good as new.
            busy = (
                (u, s) for u, s in self._shares.items() if s.in_flight or s.counted_at > now - 1
            )
            self._shares = dict(busy)
            self._sweep_at = max(2 * len(self._shares), _SWEEP_FROM_USERS)
        share = self._shares.setdefault(user_id, _Share(rate, now))
        share.credit = min(share.credit + (now - share.counted_at) * rate, rate)
        share.counted_at = now
        return share
