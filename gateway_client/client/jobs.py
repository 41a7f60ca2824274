"""The two halves of a job: from local files to an environment, and back."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gateway_client.client.handles import Environment, Job
from gateway_client.client.transfers import Inputs, LocalPath, Progress, Transfers, plan_inputs
from gateway_client.client.transport.io import Io
from gateway_client.contract.environments import DestroyEnvironmentResponse, InputObject
from gateway_client.contract.errors import ExecServiceError
from gateway_client.objects.store import Objects


@dataclass(frozen=True)
class JobRunner:
    io: Io
    objects: Callable[[], Objects]
    create: Callable[..., Awaitable[Environment]]
    """Carries an idempotency key, so calling it again gives the same environment."""
    destroy: Callable[..., Awaitable[DestroyEnvironmentResponse]]
    progress: Progress | None

    async def begin(self, inputs: Inputs, output: LocalPath | None) -> Job:
        files = await self.io.run_blocking(lambda: plan_inputs(inputs))
        if not files and output is None:
            return await self._create([])
        # Whatever would stop the results from coming back is found before any work is done.
        transfers = Transfers(await self.io.run_blocking(self.objects), self.progress)
        if output is not None:
            await self.io.run_blocking(lambda: Path(output).mkdir(parents=True, exist_ok=True))
        try:
            return await self._create(await self.io.run_blocking(lambda: transfers.stage(files)))
        finally:
            transfers.abandoned.set()
            with self.io.shielded():
                await self.io.run_blocking(transfers.unstage)

    async def end(self, job: Job, output: LocalPath | None, allow_partial: bool) -> None:
        with self.io.shielded():
            ended = job.ended = await self.destroy(job, allow_partial=allow_partial)
            if output is not None:
                fetch = Transfers(self.objects(), self.progress).fetch
                job.files = await self.io.run_blocking(lambda: fetch(ended.artifacts, Path(output)))

    async def _create(self, input_objects: Sequence[InputObject]) -> Job:
        try:
            return Job(**vars(await self.create(input_objects=input_objects)))
        except ExecServiceError:
            raise
        except BaseException:
            # The caller was interrupted, but the service goes on and would bill to the deadline.
            with self.io.shielded(), contextlib.suppress(ExecServiceError):
                environment = await self.create(input_objects=input_objects)
                await self.destroy(environment, persist_outputs=False)
            raise
