"""Decides whether a request may have an environment, and what that environment will be."""

import hashlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from gateway_client.contract import errors
from gateway_client.contract.auth import AuthContext
from gateway_client.contract.environments import CreateEnvironmentRequest, State
from gateway_client.contract.signing import canonical_json
from runtime.backend import Backend
from supervisor.environments.settings import ImageSettings, LimitSettings, ResourceClass
from supervisor.environments.sizes import require_at_most, require_small_variables
from supervisor.objects.settings import ObjectStorageSettings
from supervisor.store import environments
from supervisor.store.database import Transaction
from supervisor.store.rows import EnvironmentRow, Launch


@dataclass(frozen=True)
class Policy:
    resource_classes: Mapping[str, ResourceClass]
    images: ImageSettings
    limits: LimitSettings
    storage: ObjectStorageSettings
    max_per_user: int
    max_in_all: int


@dataclass(frozen=True)
class Application:
    row: EnvironmentRow
    launch: Launch
    budget_snapshot: Mapping[str, object] | None


def review(
    policy: Policy,
    backend: Backend,
    auth: AuthContext,
    request: CreateEnvironmentRequest,
    now: datetime,
) -> Application:
    """Everything that can be decided without the database."""
    if request.backend_policy not in ("auto", backend.backend_type):
        raise errors.BackendUnavailable(
            f"backend_policy: this service has no {request.backend_policy} backend"
        )
    resources = _resource_class(policy, request).resources
    _check_scope(auth, request)
    _check_sizes(policy, request, resources.disk_bytes)
    # The time in front makes ids sort by age.
    environment_id = f"env_{int(now.timestamp() * 1000):011x}{secrets.token_hex(10)}"
    wanted_runtime = request.max_runtime_seconds or policy.limits.default_runtime_seconds
    asked = canonical_json([auth.thread_id, request.model_dump(exclude_defaults=True)])
    own_prefix = f"{policy.storage.artifact_prefix}{environment_id}/artifacts/"
    row = EnvironmentRow(
        environment_id=environment_id,
        state=State.CREATING,
        backend_type=backend.backend_type,
        backend_id=backend.backend_id,
        user_id=auth.user_id,
        thread_id=auth.thread_id,
        resource_class=request.resource_class,
        image=_image(policy.images, request.image_ref),
        created_at=now,
        last_active_at=now,
        max_runtime_seconds=min(wanted_runtime, policy.limits.max_runtime_seconds),
        idempotency_key=request.idempotency_key,
        request_fingerprint=hashlib.sha256(asked).hexdigest(),
        artifact_prefix=request.artifact_prefix or own_prefix,
    )
    launch = Launch(
        resources=resources,
        inputs=request.input_objects,
        output_paths=request.default_output_paths,
        variables=request.env,
    )
    return Application(row, launch, request.budget_snapshot)


def earlier_row(transaction: Transaction, row: EnvironmentRow) -> EnvironmentRow | None:
    """The environment that this request already made, going by its idempotency key."""
    if row.idempotency_key is None:
        return None
    earlier = environments.with_key(transaction, row.user_id, row.idempotency_key)
    if earlier and earlier.request_fingerprint != row.request_fingerprint:
        raise errors.IdempotencyKeyReused(
            "idempotency_key was already used for a different request"
        )
    return earlier


def admit(transaction: Transaction, policy: Policy, application: Application) -> EnvironmentRow:
    """Counting and inserting are one transaction, so concurrent requests cannot pass a limit."""
    row = application.row
    if earlier := earlier_row(transaction, row):
        return earlier
    own, everyone = environments.count_unfinished(transaction, row.user_id)
    if own >= policy.max_per_user:
        raise errors.TooManyEnvironments(
            f"this user has {own} environments, which is the limit; destroy one first"
        )
    if everyone >= policy.max_in_all:
        raise errors.CapacityExhausted("the service is at its limit of environments")
    environments.insert(transaction, row, application.launch, application.budget_snapshot)
    return row


def _resource_class(policy: Policy, request: CreateEnvironmentRequest) -> ResourceClass:
    chosen = policy.resource_classes.get(request.resource_class)
    if chosen is None:
        names = ", ".join(policy.resource_classes)
        raise errors.InvalidRequest(f"resource_class: must be one of {names}")
    plan = (request.budget_snapshot or {}).get("plan")
    if chosen.plans is not None and plan not in chosen.plans:
        raise errors.PlanNotAllowed(
            f"resource_class: {request.resource_class} needs budget_snapshot.plan to be one of"
            f" {', '.join(sorted(chosen.plans))}"
        )
    return chosen


def _image(images: ImageSettings, image_ref: str | None) -> str:
    by_name = {"default": images.default, **images.allowed}
    image = by_name.get(image_ref or "default", image_ref)
    if image is None or image not in by_name.values():
        raise errors.InvalidRequest(f"image_ref: must be one of {', '.join(by_name)}")
    return image


def _check_scope(auth: AuthContext, request: CreateEnvironmentRequest) -> None:
    readable = set(auth.object_scope.read)
    for index, item in enumerate(request.input_objects):
        if item.object_key not in readable:
            raise errors.OutsideObjectScope(
                f"input_objects.{index}.object_key: {item.object_key} is not in object_scope.read"
            )
    prefix = request.artifact_prefix
    if prefix and not prefix.startswith(tuple(auth.object_scope.write_prefixes)):
        raise errors.OutsideObjectScope(
            f"artifact_prefix: {prefix} is not in object_scope.write_prefixes"
        )


def _check_sizes(policy: Policy, request: CreateEnvironmentRequest, disk_bytes: int) -> None:
    limit = policy.limits.max_command_bytes
    require_small_variables(request.env, limit)
    require_at_most("budget_snapshot", len(canonical_json(request.budget_snapshot)), limit)
    for index, item in enumerate(request.input_objects):
        field = f"input_objects.{index}.size_bytes"
        require_at_most(field, item.size_bytes, policy.storage.max_input_object_bytes)
    total = sum(item.size_bytes for item in request.input_objects)
    require_at_most("input_objects", total, disk_bytes)
