#!/usr/bin/env bash
# As root: installs this checkout for the user exec-service, or upgrades it. It starts nothing,
# and leaves the files in /etc/exec-service as they are.
set -euo pipefail
HERE=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=scripts/setup.sh
. "$HERE/../../scripts/setup.sh"

((EUID == 0)) || die "run this as root"
install_programs podman=podman runc=runc newuidmap=uidmap fuse-overlayfs=fuse-overlayfs
install_packages python3-venv dbus-user-session

# Not a system account, since only ordinary ones get the id ranges that rootless Podman needs.
id exec-service >/dev/null 2>&1 || useradd --create-home --shell /usr/sbin/nologin exec-service
uid=$(id -u exec-service)
as_service() { runuser -u exec-service -- env --chdir=/ "XDG_RUNTIME_DIR=/run/user/$uid" "$@"; }

say "Installing into /opt/exec-service"
/usr/bin/python3 -m venv /opt/exec-service
/opt/exec-service/bin/pip install --quiet --constraint "$ROOT/requirements-dev.lock" "$ROOT"

install -d -m 750 -g exec-service /etc/exec-service
[ -e /etc/exec-service/config.yaml ] || install -m 644 "$HERE/config.yaml" /etc/exec-service/
if [ ! -e /etc/exec-service/env ]; then
  install -m 640 -g exec-service /dev/null /etc/exec-service/env
  secret() { /usr/bin/python3 -c 'import secrets; print(secrets.token_hex(32))'; }
  printf '%s\n' EXECUTION_SERVICE_URL=http://127.0.0.1:9020 "EXECUTION_HMAC_SECRET=$(secret)" \
    "EXECUTION_ADMIN_TOKEN=$(secret)" STORAGE_BACKEND=s3 \
    STORAGE_S3_{ENDPOINT,BUCKET,ACCESS_KEY,SECRET_KEY}= >/etc/exec-service/env
fi

install -m 644 "$HERE"/exec-service*.{service,timer} /etc/systemd/system/
install -D -m 644 "$HERE/delegate.conf" "/etc/systemd/system/user@$uid.service.d/delegate.conf"
systemctl daemon-reload
loginctl enable-linger exec-service
systemctl start "user@$uid.service"

# Old versions of Podman would pick vfs, which copies the whole image for every container.
as_service sh -c 'mkdir -p ~/.config/containers && cd ~/.config/containers &&
  { [ -e storage.conf ] || printf "[storage]\ndriver = \"overlay\"\n" >storage.conf; }'
as_service systemctl --user enable --now podman.socket

"$ROOT/scripts/build-image"
say "Giving the sandbox image to exec-service"
podman save localhost/exec-service-python | as_service podman load --quiet
say "Fill in /etc/exec-service/env, then: systemctl enable --now exec-service exec-service-backup.timer"
