"""Real nginx and Squid on loopback, and a certificate for the servers behind them."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.harness.docs import examples
from tests.harness.installs import CHECKOUT, run
from tests.harness.waiting import free_port, wait_for


def make_certificate(folder, *names):
    """Write server.crt, which is its own authority, and server.key."""
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    files = "-subj /CN=server -out server.crt -keyout server.key"
    run(*f"{new} {files} -addext subjectAltName={','.join(names)}".split(), cwd=folder)
    return folder / "server.crt", folder / "server.key"


@contextlib.contextmanager
def nginx(http_block, port):
    """One process, with nginx's own defaults for all that `http_block` does not set."""
    with _folder() as folder:
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
        (folder / "conf").write_text(
            f"daemon off; master_process off; pid {folder}/pid; error_log stderr; events {{}}\n"
            f"http {{ access_log {folder}/access.log; {paths}\n{http_block}\n}}"
        )
        with _serving(["nginx", "-e", "stderr", "-c", folder / "conf"], folder, port):
            yield folder / "access.log"


def documented_block(service_url, port, certificate, key):
    """The manual's block for nginx, with this test's addresses and files."""
    [block] = examples(CHECKOUT / "docs/proxies.md", "nginx")
    for old, new in {
        "127.0.0.1:9020": service_url.removeprefix("http://"),
        "listen 443": f"listen 127.0.0.1:{port}",
        "/etc/exec-service/tls/server.crt": certificate,
        "/etc/exec-service/tls/server.key": key,
    }.items():
        block = block.replace(old, str(new))
    return block


@contextlib.contextmanager
def documented_nginx(service_url):
    """Yield the service's URL behind that block."""
    with _folder() as folder:
        keys, port = make_certificate(folder, "IP:127.0.0.1"), free_port()
        with nginx(documented_block(service_url, port, *keys), port):
            yield f"https://127.0.0.1:{port}/exec"


@contextlib.contextmanager
def squid(hosts, tunnel_ports=()):
    """Yield the URL of a Squid whose access rules are the package's. It resolves only `hosts`."""
    with _folder() as folder:
        (folder / "hosts").write_text("".join(f"{at} {name}\n" for name, at in hosts.items()))
        (folder / "conf").write_text(
            f"""
            acl SSL_ports port 443 {" ".join(map(str, tunnel_ports))}
            acl Safe_ports port 80 443 1025-65535
            http_access deny !Safe_ports
            http_access deny CONNECT !SSL_ports
            http_access allow localhost
            http_access deny all
            http_port 127.0.0.1:{(port := free_port())}
            hosts_file {folder}/hosts
            dns_nameservers 127.0.0.1
            visible_hostname squid.test
            pinger_enable off
            pid_filename none
            access_log none
            cache_log /dev/null
            netdb_filename none
            """
        )
        with _serving(
            ["squid", "-N", "-d1", "-n", f"test{port}", "-f", folder / "conf"], folder, port
        ):
            yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def _folder():
    """Squid gives up root, and must still read its files."""
    with tempfile.TemporaryDirectory(prefix="exec-proxy-") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@contextlib.contextmanager
def _serving(command, folder, port):
    def is_listening():
        assert process.poll() is None, (folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    program = shutil.which(command[0], path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, f"{command[0]} is not installed; scripts/test installs it"
    with (folder / "log").open("w") as log:
        process = subprocess.Popen([program, *command[1:]], stdout=log, stderr=log)
    try:
        wait_for(is_listening, command[0])
        yield
    finally:
        # Killed, Squid would leave its shared memory behind.
        process.send_signal(signal.SIGINT)
        process.wait()
