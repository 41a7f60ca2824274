# Together, the jobs run what .ci/run does. They run as root, since for anyone else the tests that
# need root are left out.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      kubernetes:
        description: Also run the Kubernetes tests, on a self-hosted runner with hybrid cgroups
        type: boolean
        default: false

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    name: ${{ matrix.sessions }}
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        sessions: [lint types unit, integration]
    env:
      SESSIONS: ${{ matrix.sessions }}
      # Unset, scripts/build-image would make a base from the runner's own apt sources.
      BASE_IMAGE: debian:12-slim
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # scripts/test installs MinIO with it.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # Ubuntu restricts them by default. Bubblewrap and rootless Podman need them.
      - name: Allow unprivileged user namespaces on this throwaway machine
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - name: Run the demo
        if: matrix.sessions == 'integration'
        run: sudo env PATH="$PATH" scripts/demo
      - name: Run the sessions
        run: |
          read -ra sessions <<<"$SESSIONS"
          sudo env PATH="$PATH" BASE_IMAGE="$BASE_IMAGE" scripts/test -s "${sessions[@]}"

  # scripts/test-cluster needs hybrid cgroups, and GitHub's runners have only cgroup v2. So no push
  # or pull request tests Kubernetes: this job is started by hand.
  #
  # Its runner is a Debian 12 machine kept for the purpose, booted with
  # systemd.unified_cgroup_hierarchy=0, with sudo that asks for no password, and labelled
  # hybrid-cgroups. A pull request can change this file, so if the repository is public, register
  # the runner with --ephemeral, for the one run.
  kubernetes:
    if: github.event_name == 'workflow_dispatch' && inputs.kubernetes
    runs-on: [self-hosted, linux, hybrid-cgroups]
    timeout-minutes: 40
    # A machine holds one test cluster at a time.
    concurrency: kubernetes
    steps:
      - name: Require hybrid cgroups
        run: ls -d /sys/fs/cgroup/memory /sys/fs/cgroup/unified
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # For MinIO and Kubernetes.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: sudo env PATH="$PATH" scripts/test-kubernetes
      # A cancelled run may leave the cluster up, and the next checkout could not delete root's files.
      - name: Clean up
        if: always() && hashFiles('scripts/test-cluster') != ''
        run: |
          sudo chown -hR "$(id -u):$(id -g)" .
          sudo scripts/test-cluster down
