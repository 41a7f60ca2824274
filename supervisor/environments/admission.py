"""Chooses a request's environment: an earlier one, its scope's, a warm sandbox, or a new row.

Counting and taking are one transaction, so concurrent requests can neither pass a limit nor share
a warm sandbox or a GPU, and a scope gets one environment.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal

from gateway_client.contract import errors
from gateway_client.contract.environments import State
from runtime.egress.policy import Egress
from supervisor.environments.mailbox import Change
from supervisor.environments.services import Services
from supervisor.environments.specs import EnvironmentSpec
from supervisor.model.rows import Allocation, EnvironmentRow, Launch, new_environment_id
from supervisor.model.settings import Requirements
from supervisor.placement import scheduler
from supervisor.placement.fair_share import Demand, Ledger, Line
from supervisor.placement.fleet import BackendSlot
from supervisor.placement.pool import Pool, pool_key
from supervisor.placement.settings import Strategy
from supervisor.store import environments, snapshots, tokens, workdirs
from supervisor.store.database import Transaction
from supervisor.workdirs.folder import WorkdirFolder


@dataclass(frozen=True)
class Admitted:
    row: EnvironmentRow
    how: Literal["repeated", "joined", "claimed", "inserted", "resumed"]
    evicted: list[EnvironmentRow] = field(default_factory=list)


@dataclass(frozen=True)
class Admission:
    services: Services
    pools: Mapping[str, Pool]
    strategy: Strategy
    max_per_user: int

    def ledger(self, allocations: Iterable[Allocation]) -> Ledger:
        """The room that these take. A paused or set-aside one takes none."""
        known = (each for each in allocations if each.user_id != environments.UNKNOWN_USER)
        held = [each for each in known if each.holds_room]
        return Ledger(list(self.services.fleet), self.strategy, self.max_per_user, held)

    def admit(
        self,
        transaction: Transaction,
        spec: EnvironmentSpec,
        may_claim: bool,
        line: Line,
        demand: Demand,
    ) -> Admitted:
        """It takes no room that is due to those before `demand`, or to any in `line` if it is new.

        A token's environment gets no more runtime than its spending limit has left.
        """
        if earlier := _repeated(transaction, spec):
            return earlier
        now = self.services.clock()
        user_id, token_id = spec.principal.user_id, spec.principal.token_id
        if workdir_id := spec.request.workdir_id:
            workdir = workdirs.owned(transaction, user_id, workdir_id)
            mount = WorkdirFolder(self.services.workdirs, workdir).mount
            spec = replace(spec, launch=spec.launch.model_copy(update={"workdir": mount}))
            # No mount can be added to a warm sandbox that is running.
            may_claim = False
        if joined := self._joined(transaction, spec):
            return joined
        if spec.request.snapshot_id:
            snapshots.usable(transaction, user_id, spec.request.snapshot_id, now)
        may_claim &= spec.snapshot_id is None
        if token_id:
            left = tokens.seconds_left(transaction, token_id, user_id, now)
            spec = replace(spec, max_runtime_seconds=min(spec.max_runtime_seconds, left))
        admitted = self._place(transaction, spec, may_claim, now, line, demand)
        if token_id:
            tokens.charge(transaction, token_id, admitted.row)
        return admitted

    def _place(
        self,
        transaction: Transaction,
        spec: EnvironmentSpec,
        may_claim: bool,
        now: datetime,
        line: Line,
        demand: Demand,
    ) -> Admitted:
        required = spec.requirements
        slot, load = self._choose(transaction, line, demand, required)
        egress = required.egress.under(slot.egress) if required.egress else slot.egress
        launch = spec.launch.model_copy(
            update={"egress": egress, **required.launch_on(slot.backend)}
        )
        budget, pool = spec.request.budget_snapshot, self.pools.get(pool_key(slot, required))
        # Whether a sandbox has the runtime's own network is fixed when it starts.
        may_claim &= egress.is_direct == slot.egress.is_direct
        # The name may have been given to another image while the request waited.
        may_claim &= bool(pool and pool.requirements.image == required.image)

        if warm := may_claim and pool and pool.claimable(load.warm, now):
            columns = spec.columns(warm.environment_id, now)
            columns.update(warm_last_used_at=now, budget_snapshot=budget)
            row = environments.claim(transaction, warm.environment_id, launch, columns)
            return Admitted(row, "claimed")

        room = scheduler.make_room(slot, load, required)
        evicted = [environments.retire(transaction, e.environment_id, now) for e in room.evicted]
        environment_id = new_environment_id(now)
        row = EnvironmentRow(
            environment_id=environment_id,
            state=State.CREATING,
            **required.columns_on(slot.backend),
            gpus=room.gpus,
            **spec.columns(environment_id, now),
        )
        environments.insert(transaction, row, launch, budget)
        return Admitted(row, "inserted", evicted)

    def readmit(
        self, transaction: Transaction, change: Change, line: Line, demand: Demand
    ) -> Admitted:
        """Find room for a paused environment, and make the change that takes it."""
        required, now = demand.requirements, self.services.clock()
        room = scheduler.make_room(*self._choose(transaction, line, demand, required), required)
        evicted = [environments.retire(transaction, e.environment_id, now) for e in room.evicted]
        return Admitted(change(transaction, room.gpus), "resumed", evicted)

    def _choose(
        self, transaction: Transaction, line: Line, demand: Demand, required: Requirements
    ) -> tuple[BackendSlot, scheduler.Load]:
        if self.services.fleet.in_maintenance:
            raise errors.UnderMaintenance("the service is under maintenance; try again later")
        if excess := required.egress and required.egress.excess_over(self.services.fleet.egress):
            raise errors.EgressNotAllowed(excess)
        allocations = environments.allocations(transaction)
        ledger = self.ledger(allocations)
        ledger.promise(line, before=demand)
        slot = ledger.choose(demand.user_id, required)
        return slot, scheduler.Load.of(slot, allocations)

    def existing(self, transaction: Transaction, spec: EnvironmentSpec) -> Admitted | None:
        """Return the environment that the request gets without starting one, if there is any."""
        return _repeated(transaction, spec) or self._joined(transaction, spec)

    def _joined(self, transaction: Transaction, spec: EnvironmentSpec) -> Admitted | None:
        scope_id = spec.request.runtime_scope_id
        row = scope_id and environments.in_scope(transaction, spec.principal.user_id, scope_id)
        if not row:
            return None
        row.require_open_scope()
        required, given = spec.requirements, spec.request.model_fields_set
        _, launch, _ = environments.load(transaction, row.environment_id)
        assert launch
        egress = self._egress_of(row, launch)
        wanted_egress = required.egress and required.egress.under(self.services.fleet.egress)
        differences = {
            "workdir_id": spec.request.workdir_id != row.workdir_id,
            "resource_class": "resource_class" in given
            and required.class_name != row.resource_class,
            "image_ref": "image_ref" in given and required.image.label != row.image,
            "egress_policy": wanted_egress and wanted_egress != egress,
            # Even if the request names none: a run must not get secrets that it was not given.
            "secrets": {each.as_requested for each in spec.launch.secrets}
            != {each.as_requested for each in launch.secrets},
        }
        if name := next(filter(differences.get, differences), None):
            other = "others" if name == "secrets" else "another"
            raise errors.ScopeMismatch(
                f"{name}: the scope's environment has {other}", environment_id=row.environment_id
            )
        return Admitted(row, "joined")

    def _egress_of(self, row: EnvironmentRow, launch: Launch) -> Egress:
        """Raises if the operator's policy has since been narrowed, and no proxy applies that."""
        slot = self.services.fleet[row.backend_id]
        if launch.egress.is_direct and not slot.egress.is_direct:
            raise errors.EgressNotAllowed(
                "the scope's environment has a wider network than the operator now allows;"
                " destroy it, and create another",
                environment_id=row.environment_id,
            )
        return launch.egress.under(slot.egress)


def _repeated(transaction: Transaction, spec: EnvironmentSpec) -> Admitted | None:
    key, user_id = spec.key, spec.principal.user_id
    earlier = key and environments.repeated(transaction, user_id, key.value, key.fingerprint)
    return Admitted(earlier, "repeated") if earlier else None
