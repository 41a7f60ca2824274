"""The schema, as migrations that run in order, each in one transaction.

A released migration is never edited: add another. Times are ISO 8601 texts in UTC.
"""

import secrets
import sqlite3
from contextlib import closing
from pathlib import Path

from sqlite_utils import Database, Migrations

from gateway_client.contract.errors import DatabaseUnavailable

migrations = Migrations("exec_service")


def migrate(path: Path) -> None:
    """Call this only while APSW does not have the file open.

    The two libraries carry separate copies of SQLite that cannot see each other's locks within one
    process, and the one that closes first would delete the other's write-ahead log.
    """
    try:
        with closing(Database(path)) as database:
            known = {each.name for each in migrations.pending(Database(memory=True))}
            if unknown := [m.name for m in migrations.applied(database) if m.name not in known]:
                raise DatabaseUnavailable(
                    f"{path} was written by a newer version of the service (it has {unknown[0]})"
                )
            migrations.apply(database)
    except sqlite3.Error as error:
        raise DatabaseUnavailable(f"{path} cannot be opened: {error}") from error


@migrations()
def m001_first_tables(database: Database) -> None:
    for statement in _FIRST_TABLES.split(";")[:-1]:
        database.execute(statement)
    database.execute("INSERT INTO exec_instance VALUES (?)", [secrets.token_hex(6)])


@migrations()
def m002_workdirs(database: Database) -> None:
    for statement in _WORKDIR_TABLES.split(";")[:-1]:
        database.execute(statement)


@migrations()
def m003_tokens_and_row_versions(database: Database) -> None:
    tables = _ROW_VERSIONS + _TOKEN_TABLES + _IMAGE_TABLE + _SNAPSHOT_TABLE + _PREVIEW_TABLE
    for statement in (tables + _HISTORY_TABLES + _LAUNCH_TABLE).split(";")[:-1]:
        database.execute(statement)
    for statement in _SEARCH_TRIGGERS:
        database.execute(statement)
    # This enters the rows that exist.
    database.execute("UPDATE exec_environments SET user_id = user_id WHERE user_id NOT NULL")


_FIRST_TABLES = """
CREATE TABLE exec_instance (
    instance_id TEXT NOT NULL
);

CREATE TABLE exec_environments (
    environment_id TEXT PRIMARY KEY,
    backend_type TEXT NOT NULL,
    backend_id TEXT NOT NULL,
    resource_ref TEXT,
    user_id TEXT,
    thread_id TEXT,
    resource_class TEXT NOT NULL,
    image TEXT NOT NULL,
    state TEXT NOT NULL,
    created_at TIMESTAMP NOT NULL,
    started_at TIMESTAMP,
    last_active_at TIMESTAMP NOT NULL,
    last_seen_at TIMESTAMP,
    stopped_at TIMESTAMP,
    finished_at TIMESTAMP,
    gpus TEXT NOT NULL DEFAULT '[]',
    is_free BOOLEAN NOT NULL DEFAULT 0,
    max_runtime_seconds INTEGER,
    command_count INTEGER NOT NULL DEFAULT 0,
    idempotency_key TEXT,
    request_fingerprint TEXT,
    artifact_prefix TEXT,
    warm_pool_key TEXT,
    warm_created_at TIMESTAMP,
    warm_last_used_at TIMESTAMP,
    warm_generation INTEGER NOT NULL DEFAULT 0,
    stop_reason TEXT,
    stop_failure TEXT,
    estimate_reason TEXT,
    error TEXT,
    artifact_upload_error TEXT,
    artifact_retry_count INTEGER NOT NULL DEFAULT 0,
    next_retry_at TIMESTAMP,
    artifact_upload_max_retries INTEGER,
    artifacts_lost BOOLEAN NOT NULL DEFAULT 0,
    force_destroy_at TIMESTAMP,
    budget_snapshot TEXT,
    stop_order_json TEXT,
    metadata_json TEXT,
    output_manifest_json TEXT,
    CHECK (CASE
        WHEN state IN ('WARMING', 'WARM_IDLE')
            THEN coalesce(user_id, thread_id, artifact_prefix, budget_snapshot) IS NULL
        WHEN state IN ('STOPPED', 'FAILED') THEN 1
        ELSE user_id IS NOT NULL AND thread_id IS NOT NULL
    END)
);
CREATE INDEX idx_exec_env_user_state ON exec_environments (user_id, state);
CREATE INDEX idx_exec_env_backend_state ON exec_environments (backend_type, backend_id, state);
CREATE INDEX idx_exec_env_created ON exec_environments (created_at, environment_id);
CREATE INDEX idx_exec_env_finished ON exec_environments (finished_at);
CREATE INDEX idx_exec_env_thread ON exec_environments (thread_id);
CREATE INDEX idx_exec_env_last_active ON exec_environments (last_active_at);
CREATE INDEX idx_exec_env_retry ON exec_environments (state, next_retry_at);
CREATE INDEX idx_exec_env_warm_pool ON exec_environments (state, warm_pool_key, warm_generation);
CREATE UNIQUE INDEX idx_exec_env_idempotency ON exec_environments (user_id, idempotency_key)
    WHERE idempotency_key IS NOT NULL;

CREATE TABLE exec_warm_pools (
    pool_key TEXT PRIMARY KEY,
    backend_type TEXT NOT NULL,
    backend_id TEXT NOT NULL,
    resource_class TEXT NOT NULL,
    image TEXT NOT NULL,
    min_idle INTEGER NOT NULL,
    max_idle INTEGER NOT NULL,
    current_idle INTEGER NOT NULL DEFAULT 0,
    current_warming INTEGER NOT NULL DEFAULT 0,
    enabled BOOLEAN NOT NULL DEFAULT 1,
    generation INTEGER NOT NULL DEFAULT 0,
    fingerprint TEXT,
    warm_ttl_seconds INTEGER NOT NULL,
    idle_timeout_seconds INTEGER NOT NULL,
    created_at TIMESTAMP NOT NULL,
    updated_at TIMESTAMP NOT NULL
);
CREATE INDEX idx_warm_pools_backend ON exec_warm_pools (backend_type, backend_id, enabled);
CREATE INDEX idx_warm_pools_resource ON exec_warm_pools (resource_class, image, enabled);

CREATE TABLE exec_pending_usage (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    environment_id TEXT NOT NULL UNIQUE,
    user_id TEXT NOT NULL,
    thread_id TEXT NOT NULL,
    backend_type TEXT NOT NULL,
    resource_class TEXT NOT NULL,
    runtime_seconds REAL NOT NULL,
    command_count INTEGER NOT NULL,
    usage_estimated BOOLEAN NOT NULL DEFAULT 0,
    estimate_reason TEXT,
    usage_start_at TIMESTAMP NOT NULL,
    usage_end_at TIMESTAMP NOT NULL,
    artifacts_registered BOOLEAN NOT NULL DEFAULT 0,
    artifacts_lost BOOLEAN NOT NULL DEFAULT 0,
    artifact_registration_retry_count INTEGER NOT NULL DEFAULT 0,
    artifact_registration_error TEXT,
    artifacts_unregistered BOOLEAN NOT NULL DEFAULT 0,
    settled INTEGER NOT NULL DEFAULT 0,
    created_at TIMESTAMP NOT NULL,
    settled_at TIMESTAMP,
    budget_snapshot TEXT,
    output_manifest_json TEXT
);
CREATE INDEX idx_pending_usage_settled_created ON exec_pending_usage (settled, created_at);
CREATE INDEX idx_pending_usage_settled_id ON exec_pending_usage (settled, id);
CREATE INDEX idx_pending_usage_user_created ON exec_pending_usage (user_id, created_at);

CREATE TABLE exec_backends (
    backend_id TEXT PRIMARY KEY,
    backend_type TEXT NOT NULL,
    enabled BOOLEAN NOT NULL DEFAULT 1,
    drain BOOLEAN NOT NULL DEFAULT 0,
    maintenance BOOLEAN NOT NULL DEFAULT 0,
    healthy BOOLEAN NOT NULL DEFAULT 0,
    capacity_json TEXT,
    resource_classes_json TEXT,
    last_error TEXT,
    updated_at TIMESTAMP NOT NULL
);

CREATE TABLE exec_admin_audit_log (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    request_id TEXT NOT NULL,
    operation TEXT NOT NULL,
    target_type TEXT,
    target_id TEXT,
    actor TEXT NOT NULL,
    payload_json TEXT,
    status TEXT NOT NULL,
    created_at TIMESTAMP NOT NULL
);
CREATE INDEX idx_audit_created ON exec_admin_audit_log (created_at);

CREATE TABLE exec_auth_nonces (
    user_id TEXT NOT NULL,
    nonce TEXT NOT NULL,
    issued_at INTEGER NOT NULL,
    expires_at TIMESTAMP NOT NULL,
    created_at TIMESTAMP NOT NULL,
    PRIMARY KEY (user_id, nonce)
) WITHOUT ROWID;
CREATE INDEX idx_auth_nonces_expires_at ON exec_auth_nonces (expires_at);
"""

_WORKDIR_TABLES = """
ALTER TABLE exec_environments ADD COLUMN workdir_id TEXT;
ALTER TABLE exec_environments ADD COLUMN runtime_scope_id TEXT;
ALTER TABLE exec_environments ADD COLUMN pending_cleanup TEXT;
ALTER TABLE exec_environments ADD COLUMN skills_json TEXT;
CREATE INDEX idx_exec_env_workdir ON exec_environments (workdir_id)
    WHERE workdir_id IS NOT NULL AND finished_at IS NULL;
CREATE UNIQUE INDEX idx_exec_env_scope ON exec_environments (user_id, runtime_scope_id)
    WHERE runtime_scope_id IS NOT NULL AND finished_at IS NULL;

CREATE TABLE exec_runs (
    environment_id TEXT NOT NULL,
    run_id TEXT NOT NULL,
    parent_run_id TEXT,
    state TEXT NOT NULL,
    PRIMARY KEY (environment_id, run_id)
) WITHOUT ROWID;
CREATE INDEX idx_runs_parent ON exec_runs (environment_id, parent_run_id);
CREATE INDEX idx_runs_state ON exec_runs (state);

CREATE TABLE exec_workdirs (
    workdir_id TEXT PRIMARY KEY,
    user_id TEXT NOT NULL,
    name TEXT,
    uid INTEGER NOT NULL CHECK (uid > 0),
    quota_bytes INTEGER NOT NULL,
    created_at TIMESTAMP NOT NULL,
    state TEXT NOT NULL,
    used_bytes INTEGER,
    revision INTEGER NOT NULL,
    idempotency_key TEXT,
    request_fingerprint TEXT
);
CREATE INDEX idx_workdirs_user ON exec_workdirs (user_id, state);
CREATE INDEX idx_workdirs_state ON exec_workdirs (state, used_bytes);
CREATE UNIQUE INDEX idx_workdirs_idempotency ON exec_workdirs (user_id, idempotency_key)
    WHERE idempotency_key IS NOT NULL;

CREATE TABLE exec_bridge_keys (
    workdir_id TEXT NOT NULL,
    idempotency_key TEXT NOT NULL,
    request_fingerprint TEXT NOT NULL,
    answer_json TEXT NOT NULL,
    created_at TIMESTAMP NOT NULL,
    PRIMARY KEY (workdir_id, idempotency_key)
);
CREATE INDEX idx_bridge_keys_created ON exec_bridge_keys (created_at);

CREATE TABLE exec_skill_grants (
    user_id TEXT NOT NULL,
    name TEXT NOT NULL,
    version TEXT NOT NULL,
    PRIMARY KEY (user_id, name)
) WITHOUT ROWID;
"""

_ROW_VERSIONS = """
ALTER TABLE exec_environments ADD COLUMN version INTEGER NOT NULL DEFAULT 0;
ALTER TABLE exec_environments ADD COLUMN has_variables BOOLEAN NOT NULL DEFAULT 0;
ALTER TABLE exec_environments ADD COLUMN labels TEXT NOT NULL DEFAULT '{}';
ALTER TABLE exec_instance ADD COLUMN grants_version INTEGER NOT NULL DEFAULT 0;
"""

_TOKEN_TABLES = """
ALTER TABLE exec_environments ADD COLUMN inherited_json TEXT;

CREATE TABLE exec_tokens (
    token_id TEXT PRIMARY KEY,
    kind TEXT NOT NULL,
    user_id TEXT NOT NULL,
    thread_id TEXT,
    issued_at TIMESTAMP NOT NULL,
    created_at TIMESTAMP NOT NULL,
    expires_at TIMESTAMP NOT NULL,
    last_used_at TIMESTAMP,
    revoked_at TIMESTAMP,
    max_minutes INTEGER NOT NULL,
    key_prefix TEXT,
    gateway_id TEXT
);
CREATE INDEX idx_tokens_user ON exec_tokens (user_id, thread_id);
CREATE INDEX idx_tokens_created ON exec_tokens (created_at, token_id);
CREATE INDEX idx_tokens_expires ON exec_tokens (expires_at);
CREATE INDEX idx_tokens_gateway ON exec_tokens (gateway_id, expires_at)
    WHERE gateway_id IS NOT NULL;

CREATE TABLE exec_token_environments (
    environment_id TEXT PRIMARY KEY,
    token_id TEXT NOT NULL,
    minutes INTEGER NOT NULL
);
CREATE INDEX idx_token_environments_token ON exec_token_environments (token_id);

CREATE TABLE exec_token_revocations (
    user_id TEXT NOT NULL,
    thread_id TEXT NOT NULL,
    revoked_at TIMESTAMP NOT NULL,
    PRIMARY KEY (user_id, thread_id)
) WITHOUT ROWID;
"""

_IMAGE_TABLE = """
CREATE TABLE exec_images (
    image_id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    origin TEXT NOT NULL,
    state TEXT NOT NULL,
    reference TEXT,
    is_root BOOLEAN NOT NULL,
    oci_runtime TEXT,
    warm INTEGER NOT NULL,
    pinned TEXT NOT NULL,
    is_released BOOLEAN NOT NULL,
    error TEXT,
    created_at TIMESTAMP NOT NULL,
    last_used_at TIMESTAMP,
    log_start INTEGER NOT NULL DEFAULT 0,
    log TEXT NOT NULL DEFAULT ''
);
"""

_SNAPSHOT_TABLE = """
ALTER TABLE exec_environments ADD COLUMN earlier_seconds REAL NOT NULL DEFAULT 0;
ALTER TABLE exec_environments ADD COLUMN intervals_json TEXT;
ALTER TABLE exec_environments ADD COLUMN resumed_at TIMESTAMP;
ALTER TABLE exec_environments ADD COLUMN paused_at TIMESTAMP;
ALTER TABLE exec_environments ADD COLUMN pause_expires_at TIMESTAMP;
ALTER TABLE exec_environments ADD COLUMN processes_kept BOOLEAN NOT NULL DEFAULT 1;
ALTER TABLE exec_environments ADD COLUMN snapshot_id TEXT;
CREATE INDEX idx_exec_env_snapshot ON exec_environments (snapshot_id)
    WHERE snapshot_id IS NOT NULL AND finished_at IS NULL;
CREATE INDEX idx_exec_env_on_disk ON exec_environments (state, pause_expires_at)
    WHERE state = 'PAUSED' AND snapshot_id IS NOT NULL;
ALTER TABLE exec_pending_usage ADD COLUMN intervals_json TEXT;

CREATE TABLE exec_snapshots (
    snapshot_id TEXT PRIMARY KEY,
    state INTEGER NOT NULL,
    purpose TEXT NOT NULL,
    user_id TEXT NOT NULL,
    thread_id TEXT NOT NULL,
    environment_id TEXT NOT NULL,
    name TEXT,
    idempotency_key TEXT,
    request_fingerprint TEXT,
    created_at TIMESTAMP NOT NULL,
    expires_at TIMESTAMP NOT NULL,
    resource_class TEXT NOT NULL,
    image TEXT NOT NULL,
    image_id TEXT,
    image_digest TEXT,
    is_root BOOLEAN NOT NULL,
    object_key TEXT,
    sha256 TEXT NOT NULL,
    size_bytes INTEGER NOT NULL,
    disk_bytes INTEGER NOT NULL,
    contents_json TEXT
);
CREATE INDEX idx_snapshots_user ON exec_snapshots (user_id, state);
CREATE INDEX idx_snapshots_state ON exec_snapshots (state, expires_at);
CREATE INDEX idx_snapshots_environment ON exec_snapshots (environment_id, idempotency_key);
"""

_PREVIEW_TABLE = """
CREATE TABLE exec_previews (
    preview_id TEXT PRIMARY KEY,
    environment_id TEXT NOT NULL,
    label TEXT NOT NULL UNIQUE,
    port INTEGER NOT NULL,
    public BOOLEAN NOT NULL,
    resume_on_visit BOOLEAN NOT NULL,
    rewrite_host BOOLEAN NOT NULL,
    created_at TIMESTAMP NOT NULL,
    expires_at TIMESTAMP NOT NULL,
    revoked_at TIMESTAMP,
    idempotency_key TEXT,
    request_fingerprint TEXT
);
CREATE INDEX idx_previews_environment ON exec_previews (environment_id);
"""

_HISTORY_TABLES = """
CREATE TABLE exec_events (
    id INTEGER PRIMARY KEY,
    environment_id TEXT NOT NULL,
    kind TEXT NOT NULL,
    name TEXT,
    at TIMESTAMP NOT NULL,
    fields_json TEXT NOT NULL
);
CREATE INDEX idx_events_environment ON exec_events (environment_id, kind);
CREATE UNIQUE INDEX idx_events_name ON exec_events (environment_id, kind, name)
    WHERE name IS NOT NULL;
CREATE INDEX idx_events_at ON exec_events (at);

CREATE TABLE exec_search_terms (
    term TEXT NOT NULL,
    term_created_at TIMESTAMP NOT NULL,
    term_environment_id TEXT NOT NULL,
    PRIMARY KEY (term, term_created_at, term_environment_id)
) WITHOUT ROWID;

CREATE INDEX idx_exec_env_failed ON exec_environments (created_at, environment_id)
    WHERE state = 'FAILED' OR stop_reason = 'lost' OR artifacts_lost;
CREATE INDEX idx_audit_not_routine ON exec_admin_audit_log (id)
    WHERE status != 'success' OR operation NOT IN ('mark_settled', 'mark_artifacts_registered');
ALTER TABLE exec_warm_pools ADD COLUMN resized_min_idle INTEGER;
"""

# `metadata_json` keeps only the values of `env`, which `scrubbing` takes out at start-up.
_LAUNCH_TABLE = """
CREATE TABLE exec_launches (
    environment_id TEXT PRIMARY KEY,
    version INTEGER NOT NULL DEFAULT 0,
    launch_json TEXT NOT NULL
);
INSERT INTO exec_launches (environment_id, launch_json)
    SELECT environment_id, json_remove(metadata_json, '$.variables') FROM exec_environments
    WHERE metadata_json NOT NULL AND finished_at IS NULL;
UPDATE exec_environments SET metadata_json = iif(
    json_extract(metadata_json, '$.variables') != '{}',
    json_object('variables', json_extract(metadata_json, '$.variables')),
    NULL
) WHERE metadata_json NOT NULL;
"""

# Triggers also cover the rows that are restored from records.
_TERMS = """
SELECT {row}.environment_id AS term UNION SELECT {row}.user_id UNION SELECT {row}.thread_id
UNION SELECT term.value FROM json_each({row}.labels) AS label,
    json_each(json_array(label.key, label.value, label.key || '=' || label.value)) AS term
WHERE label.key NOT GLOB 'e2b:*'
"""
_ADD_TERMS = f"""
INSERT INTO exec_search_terms SELECT term, new.created_at, new.environment_id
FROM ({_TERMS.format(row="new")}) WHERE term NOT NULL AND new.user_id NOT NULL;
"""
_DELETE_TERMS = f"""
DELETE FROM exec_search_terms WHERE term IN ({_TERMS.format(row="old")})
AND term_created_at = old.created_at AND term_environment_id = old.environment_id;
"""
_SEARCH_TRIGGERS = [
    f"CREATE TRIGGER search_terms_{name} AFTER {event} ON exec_environments BEGIN {body} END"
    for name, event, body in (
        ("insert", "INSERT", _ADD_TERMS),
        ("update", "UPDATE OF user_id, thread_id, labels, created_at", _DELETE_TERMS + _ADD_TERMS),
        ("delete", "DELETE", _DELETE_TERMS),
    )
]
