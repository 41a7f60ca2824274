"""The `exec-service` command. Each command imports its work late, so that the others start fast.

It may import every other package, and is the only one of the service's to use the client.
"""

import secrets
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from daemon.cli import admin, previews, snapshots
from daemon.cli.admin import EnvFile
from daemon.cli.image import app as image_app
from daemon.cli.secret_option import Secrets, read_secrets
from gateway_client.contract.egress import EgressPolicy

app = typer.Typer(
    help="Runs AI agents' code in sandboxes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(admin.app, name="admin")
app.add_typer(image_app, name="image")
app.add_typer(previews.app, name="preview")
app.add_typer(snapshots.app, name="snapshot")

Runtime = Annotated[
    Literal["podman", "process"] | None,
    typer.Option(help="The sandbox runtime. The default is podman with --image, else process."),
]
Image = Annotated[str | None, typer.Option(help="The Podman image that sandboxes run.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="A dotted config key and a YAML value."),
]
Output = Annotated[Path, typer.Option(metavar="DIR", help="Where new and edited files are saved.")]
User = Annotated[str, typer.Option(help="The user to whom the usage is recorded.")]
AllowPartial = Annotated[
    bool, typer.Option("--allow-partial", help="Give up outputs that are past a limit.")
]
ResourceClass = Annotated[str, typer.Option(help="The size of the sandbox.")]
ImageName = Annotated[str | None, typer.Option(help="An image's name, or an allowed reference.")]
Egress = Annotated[EgressPolicy | None, typer.Option(help="Narrow what the sandbox may reach.")]
AllowedHosts = Annotated[
    list[str] | None,
    typer.Option("--allow-host", metavar="HOST", help="Let the sandbox reach only these."),
]
SyncInterval = Annotated[
    int | None, typer.Option(min=1, help="Store changed outputs every so many seconds.")
]
MaxRuntime = Annotated[int | None, typer.Option(min=1, help="Seconds that a sandbox may run.")]
MaxMinutes = Annotated[
    int | None,
    typer.Option(min=1, help="The spending limit: minutes that all its sandboxes may run."),
]
Workdir = Annotated[str | None, typer.Option(metavar="ID", help="Use this workdir as /workspace.")]
Plan = Annotated[str | None, typer.Option(help="For a resource class that needs a plan.")]
Inputs = Annotated[
    list[Path] | None,
    typer.Option("--input", metavar="PATH", help="A file or folder to put in /workspace."),
]
SizeOrSnapshots = Annotated[
    str | None, typer.Option(help="The size of the sandbox. Unset, small or the snapshot's.")
]
FromSnapshot = Annotated[
    str | None, typer.Option(metavar="ID|NAME", help="Begin with this snapshot's files.")
]
RunAs = Annotated[
    str | None, typer.Option("--as", metavar="NAME", help="In a root image, run as this user.")
]


def _create_options(
    resource_class: str | None,
    image: str | None,
    egress: EgressPolicy | None,
    allowed_hosts: list[str] | None,
    sync_interval: int | None,
    plan: str | None,
) -> dict[str, Any]:
    return {
        "resource_class": resource_class,
        "image_ref": image,
        "egress_policy": egress,
        "egress_allowlist": allowed_hosts or None,
        "sync_interval_seconds": sync_interval,
        "budget_snapshot": {"plan": plan} if plan else None,
    }


@app.command()
def serve(config: Annotated[Path, typer.Option(metavar="FILE", help="The YAML config.")]) -> None:
    """Run the production daemon."""
    from daemon.cli.serve import serve_config

    serve_config(config)


@app.command()
def dev(
    directory: Annotated[
        Path, typer.Option("--dir", metavar="DIR", help="Holds all state, and .env for clients.")
    ],
    port: Annotated[int | None, typer.Option(help="The default is 9020; 0 takes any.")] = None,
    runtime: Runtime = None,
    image: Image = None,
    overrides: Overrides = None,
) -> None:
    """Run the same daemon on embedded defaults, with no set-up."""
    from daemon.cli.serve import serve_dev

    serve_dev(directory, port, runtime, image, overrides or [])


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[
        list[str], typer.Argument(help="A program and its arguments, or one line for the shell.")
    ],
    inputs: Inputs = None,
    output: Output = Path("outputs"),
    timeout: Annotated[int, typer.Option(min=1, help="Seconds that the command may take.")] = 3600,
    wait: Annotated[
        int, typer.Option(min=0, help="Seconds to wait for room on the service.")
    ] = 600,
    resource_class: SizeOrSnapshots = None,
    image: ImageName = None,
    snapshot: FromSnapshot = None,
    save_snapshot: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="If the command succeeds, take a snapshot.",
            callback=snapshots.checked_name,
        ),
    ] = None,
    egress: Egress = None,
    allowed_hosts: AllowedHosts = None,
    secret: Secrets = None,
    sync_interval: SyncInterval = None,
    plan: Plan = None,
    stdin: Annotated[
        bool, typer.Option("--stdin", help="Pass standard input, as UTF-8, to the command.")
    ] = False,
    user: User = "local",
    run_as: RunAs = None,
    allow_partial: AllowPartial = False,
    env_file: EnvFile = None,
) -> None:
    """Run one job on the service that EXECUTION_SERVICE_URL names, and exit with its status."""
    from daemon.cli.job import JobOptions, run_job

    terms = _create_options(resource_class, image, egress, allowed_hosts, sync_interval, plan)
    terms |= {"wait_seconds": wait, "secrets": read_secrets(secret) or None}
    options = JobOptions(
        command,
        inputs or [],
        output,
        timeout,
        terms,
        user,
        allow_partial,
        stdin,
        run_as,
        snapshot,
        save_snapshot,
    )
    raise typer.Exit(run_job(options, env_file))


@app.command()
def shell(
    environment_id: Annotated[
        str | None, typer.Argument(help="Unset, a new environment is made, and ended afterwards.")
    ] = None,
    terminal: Annotated[
        str | None, typer.Option(metavar="ID", help="Attach to this terminal of the environment.")
    ] = None,
    command: Annotated[str | None, typer.Option(help="Run this in place of a shell.")] = None,
    inputs: Inputs = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where new and edited files are saved. Unset, outputs."),
    ] = None,
    timeout: Annotated[
        int | None, typer.Option(min=1, help="Seconds that a new environment may run. Unset, 3600.")
    ] = None,
    resource_class: SizeOrSnapshots = None,
    image: ImageName = None,
    snapshot: FromSnapshot = None,
    egress: Egress = None,
    allowed_hosts: AllowedHosts = None,
    secret: Secrets = None,
    sync_interval: SyncInterval = None,
    plan: Plan = None,
    user: snapshots.Owner = "local",
    run_as: RunAs = None,
    allow_partial: AllowPartial = False,
    env_file: EnvFile = None,
) -> None:
    """Open an interactive terminal, and exit with its status. Ctrl-] and then d detaches.

    The options for files, limits and the image are for a new environment.
    """
    from daemon.cli.job import JobOptions
    from daemon.cli.shell import ShellOptions, shell_as_job, shell_in
    from gateway_client import EnvironmentRef

    terms = _create_options(resource_class, image, egress, allowed_hosts, sync_interval, plan)
    terms["secrets"] = read_secrets(secret) or None
    options = ShellOptions(terminal, command, run_as, env_file)
    if terminal and (command or run_as or not environment_id):
        fault = "needs the environment's id, and cannot go with --command or --as"
        raise typer.BadParameter(fault, param_hint="--terminal")
    if environment_id is not None:
        if any((*terms.values(), inputs, output, timeout, snapshot, allow_partial)):
            raise typer.BadParameter("an environment's id cannot go with options for a new one")
        raise typer.Exit(shell_in(EnvironmentRef(environment_id, user, "cli"), options))
    job_options = JobOptions(
        command=[],
        inputs=inputs or [],
        output=output or Path("outputs"),
        timeout=timeout or 3600,
        create_options=terms | {"wait_seconds": 600},
        user=user,
        allow_partial=allow_partial,
        pass_stdin=False,
        run_as=run_as,
        snapshot=snapshot,
        save_snapshot=None,
    )
    raise typer.Exit(shell_as_job(job_options, options))


@app.command()
def terminals(
    environment_id: str,
    close: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="First end this terminal's programs.")
    ] = None,
    user: snapshots.Owner = "local",
    as_json: admin.AsJson = False,
    env_file: EnvFile = None,
) -> None:
    """List an environment's terminals."""
    from daemon.cli.shell import show_terminals
    from gateway_client import EnvironmentRef

    show_terminals(EnvironmentRef(environment_id, user, "cli"), close or [], as_json, env_file)


@app.command()
def collect(
    environment_id: str,
    output: Output = Path("outputs"),
    paths: Annotated[
        list[str] | None,
        typer.Option("--path", metavar="PATH", help="Save only this, such as /workspace/plots."),
    ] = None,
    user: User = "local",
    allow_partial: AllowPartial = False,
    env_file: EnvFile = None,
) -> None:
    """End a job that `run` could not, and save its outputs."""
    from daemon.cli.job import collect_job
    from gateway_client import EnvironmentRef

    environment = EnvironmentRef(environment_id, user, "collect")
    raise typer.Exit(collect_job(environment, output, paths or [], allow_partial, env_file))


for _command in (snapshots.fork, snapshots.pause, snapshots.resume):
    app.command()(_command)


@app.command()
def forward(
    environment_id: str,
    ports: Annotated[
        str,
        typer.Argument(
            metavar="PORT[:LOCAL]",
            help="The port in the sandbox, and the local one if that differs. A LOCAL of 0 takes"
            " any.",
        ),
    ],
    user: snapshots.Owner = "local",
    env_file: EnvFile = None,
) -> None:
    """Forward a TCP port on 127.0.0.1 into an environment, and print its address."""
    from daemon.cli.forward import run_forward
    from gateway_client import EnvironmentRef

    run_forward(EnvironmentRef(environment_id, user, "cli"), ports, env_file)


@app.command()
def watch(
    environment_id: str,
    path: Annotated[str, typer.Argument(help="The folder in the sandbox.")] = "/workspace",
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Leave out this name at any depth.")
    ] = None,
    user: snapshots.Owner = "local",
    env_file: EnvFile = None,
) -> None:
    """Print the changes in an environment's folder as they happen."""
    from daemon.cli.watch import run_watch
    from gateway_client import EnvironmentRef

    run_watch(EnvironmentRef(environment_id, user, "cli"), path, exclude or [], env_file)


@app.command()
def token(
    context: typer.Context,
    user: Annotated[str, typer.Option(help="The user whose token it is.")],
    thread: Annotated[
        str, typer.Option(help="Each thread has a sandbox of its own. With --e2b, e2b by default.")
    ] = "mcp",
    ttl: Annotated[
        int | None,
        typer.Option(min=1, help="Seconds until it expires: an hour, or 30 days with --e2b."),
    ] = None,
    e2b: Annotated[
        bool, typer.Option("--e2b", help="Print an API key and the settings for E2B's SDKs.")
    ] = False,
    may_build: Annotated[
        bool, typer.Option("--may-build", help="Let the API key build templates, unsandboxed.")
    ] = False,
    max_runtime: MaxRuntime = None,
    max_minutes: MaxMinutes = None,
    workdir: Workdir = None,
    artifact_prefix: Annotated[str | None, typer.Option(help="Where results are stored.")] = None,
    resource_class: ResourceClass = "small",
    image: ImageName = None,
    egress: Egress = None,
    allowed_hosts: AllowedHosts = None,
    sync_interval: SyncInterval = None,
    plan: Plan = None,
    env_file: EnvFile = None,
) -> None:
    """Print a bearer token for /mcp, or an API key for E2B's SDKs. It needs the signing secret.

    See `admin tokens` and `admin revoke-tokens` for those that have been given out.
    """
    from daemon.cli.mcp import print_token
    from gateway_client.contract.tokens import LONGEST_LIFE_SECONDS

    terms = _create_options(resource_class, image, egress, allowed_hosts, sync_interval, plan)
    terms |= {"user_id": user, "thread_id": thread, "artifact_prefix": artifact_prefix}
    terms |= {"max_minutes": max_minutes, "workdir_id": workdir}
    if e2b:
        terms |= {"kind": "e2b", "may_build": may_build}
        if (source := context.get_parameter_source("thread")) and source.name == "DEFAULT":
            terms["thread_id"] = "e2b"
    elif may_build:
        raise typer.BadParameter("needs --e2b", param_hint="--may-build")
    lifetime = ttl or (LONGEST_LIFE_SECONDS if e2b else 3600)
    print_token(lifetime, terms | {"max_runtime_seconds": max_runtime}, env_file)


@app.command()
def mcp(
    user: User = "local",
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save the results here at the end.")
    ] = None,
    max_runtime: MaxRuntime = None,
    max_minutes: MaxMinutes = None,
    workdir: Workdir = None,
    resource_class: ResourceClass = "small",
    image: ImageName = None,
    egress: Egress = None,
    allowed_hosts: AllowedHosts = None,
    sync_interval: SyncInterval = None,
    plan: Plan = None,
    env_file: EnvFile = None,
) -> None:
    """Speak MCP on stdin and stdout, for the service that EXECUTION_SERVICE_URL names.

    With EXECUTION_MCP_TOKEN set it needs no secret, and that token decides all but --env-file.
    """
    from daemon.cli.mcp import run_stdio

    terms = _create_options(resource_class, image, egress, allowed_hosts, sync_interval, plan)
    terms |= {"user_id": user, "thread_id": f"mcp_{secrets.token_hex(8)}"}
    terms |= {"max_minutes": max_minutes, "workdir_id": workdir}
    run_stdio(terms | {"max_runtime_seconds": max_runtime}, output, env_file)


@app.command()
def volumes(
    directory: Annotated[
        Path,
        typer.Option("--dir", metavar="DIR", help="Holds the volumes. It is root's alone."),
    ],
    user: Annotated[str, typer.Option(help="The user that runs the daemon.")],
) -> None:
    """Mount sandboxes' volumes for a rootless daemon. systemd starts it, as root."""
    from daemon.cli.volumes import run_volume_service

    run_volume_service(directory, user)


@app.command()
def doctor(
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Check this config. Without it, what dev would use."),
    ] = None,
    runtime: Runtime = None,
    image: Image = None,
    overrides: Overrides = None,
) -> None:
    """Check the secrets, runtime, image, limits and store, and say how to fix each fault."""
    from daemon.cli.doctor import run_doctor

    if config and (runtime or image or overrides):
        raise typer.BadParameter(
            "cannot go with --runtime, --image or --set", param_hint="--config"
        )
    raise typer.Exit(run_doctor(config, runtime, image, overrides or []))
