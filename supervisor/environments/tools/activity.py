"""Follows what the agent reports: how many commands have started, and whether any still runs."""

import math
from collections.abc import Callable

import trio

from gateway_client.contract.errors import ExecServiceError
from runtime.backends.connection import DiedDuringCall, StreamBroken
from runtime.backends.sandbox import Sandbox
from runtime.protocol.commands import ACTIVITY, ListCommands, WatchActivity

_PAUSE_SECONDS = 1


async def watch(
    sandbox: Sandbox, on_quiet: Callable[[], None], on_change: Callable[[], None]
) -> None:
    """Update the sandbox's `commands_started` and `background_count`, until cancelled.

    `on_quiet` is called whenever the last background command ends.
    """

    def note(background_count: int) -> None:
        if sandbox.background_count and not background_count:
            on_quiet()
        sandbox.background_count = background_count
        on_change()

    agent = sandbox.agent
    while True:
        try:
            if WatchActivity.op in (await agent.connect()).capabilities:
                async with agent.stream(WatchActivity(), answer_within=math.inf) as stream:
                    # The agent sends whole records, and windows are a multiple of their size.
                    while len(records := await stream.receive()) >= ACTIVITY.size:
                        # Only the last one is read, so that a flood cannot keep the daemon busy.
                        started, background_count = ACTIVITY.unpack(records[-ACTIVITY.size :])
                        sandbox.note_commands_started(started)
                        note(background_count)
            else:
                listed = await agent.call(ListCommands())
                note(sum(each.outcome is None for each in listed.commands))
        except ExecServiceError as error:
            if isinstance(error, StreamBroken | DiedDuringCall):
                continue
        await trio.sleep(_PAUSE_SECONDS)
