"""`watch_files`, judged by keeping a copy of the tree from its events alone."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway_client import errors

pytestmark = [pytest.mark.reuses_env, pytest.mark.any_user]


class Watcher:
    def __init__(self, client, env, path="/workspace", **options):
        self.ask = lambda **more: client.watch_files(env, path, **options, **more)
        first = self.ask(wait_seconds=600)
        assert (first.events, first.overflowed) == ([], False)
        self.cursor = first.cursor

    def page(self, **more):
        page = self.ask(cursor=self.cursor, **more)
        self.cursor = page.cursor
        return page

    def events(self):
        events = []
        while (page := self.page()).events:
            assert not page.overflowed
            events += page.events
        assert not page.overflowed
        return events

    def changes(self):
        return [(each.kind, each.path.removeprefix("/workspace/")) for each in self.events()]


def test_each_kind_of_change_is_reported_at_any_depth(client, env, sh):
    sh("mkdir -p src/deep node_modules; echo 1 > src/deep/a.py; ln -s /tmp outside")
    watcher = Watcher(client, env, exclude=["node_m*"])
    start = watcher.cursor
    client.write_file(env, "/workspace/src/deep/a.py", "2")
    client.write_file(env, "/workspace/温.txt", "new")
    sh("touch node_modules/x /tmp/y; mkdir src/node_modules; touch src/node_modules/z")
    assert watcher.changes() == [("modified", "src/deep/a.py"), ("created", "温.txt")]
    assert len(client.watch_files(env, cursor=start, exclude=["node_m*"]).events) == 2

    sh(r"mv src lib; printf x > $(printf 'bad\377')")
    assert watcher.changes() == [
        ("deleted", "src"),
        *(("created", path) for path in ("lib", "lib/deep", "lib/deep/a.py", "bad%FF")),
    ]
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(watcher.page, wait_seconds=120)
        sh("chmod +x lib/deep/a.py")
        (event,) = waiting.result().events
    assert (event.path, event.kind) == ("/workspace/lib/deep/a.py", "modified")


@pytest.mark.parametrize("seed", range(int(os.environ.get("TREE_SEEDS", 1))))
def test_the_events_rebuild_any_tree(client, env, sh, seed):
    chosen = random.Random(seed)

    def path():
        return "/".join(chosen.choices("abc", k=chosen.randint(1, 3)))

    steps = ["mkdir -p {}/m", "mkdir -p {}", "echo x >> {}", "mv {} {}", "mv {} {}", "rm -r {}"]
    steps += ["rm -rf /tmp/o; mv {} /tmp/o", "mv /tmp/o {}"]
    watcher, copy = Watcher(client, env), set()
    for _ in range(4):
        sh("\n".join(chosen.choice(steps).format(path(), path()) for _ in range(40)))
        for event in watcher.events():
            if event.kind == "deleted":
                copy = {each for each in copy if not f"{each}/".startswith(f"{event.path}/")}
            else:
                copy.add(event.path)
        assert copy == set(sh("find /workspace -mindepth 1").stdout.split())


@pytest.mark.needs("linux")
def test_exchanged_and_reopened_folders_are_followed(client, env, sh, python3):
    sh("mkdir -p new live shut/inner; touch new/a live/b; chmod 600 shut")
    watcher = Watcher(client, env)
    renameat2 = 'ctypes.CDLL(None).syscall({"x86_64": 316, "aarch64": 276}[os.uname().machine]'
    exchange = f'import ctypes, os; assert not {renameat2}, -100, b"new", -100, b"live", 2)'
    assert sh(f"{python3} -c '{exchange}'").exit_code == 0
    last_kinds = {path: kind for kind, path in watcher.changes()}
    assert last_kinds == dict.fromkeys(("new", "new/b", "live", "live/a"), "created")

    sh("chmod 700 shut")
    watcher.events()
    sh("touch live/c shut/inner/d")
    assert watcher.changes() == [("created", "live/c"), ("created", "shut/inner/d")]


@pytest.mark.local
def test_missed_changes_are_never_silent(service, client, env, sh):
    sh("mkdir d")
    watcher = Watcher(client, env, "/workspace/d")
    service.drop_channel(env.environment_id)
    sh("touch d/kept")
    assert watcher.changes() == [("created", "d/kept")]

    sh("cd d; i=0; while [ $((i += 1)) -le 10001 ]; do : > $i; done")
    page = watcher.page()
    assert (page.overflowed, page.events) == (True, [])
    sh("mv d gone; mkdir d")
    assert [(each.kind, each.path) for each in watcher.page().events] == [
        ("deleted", "/workspace/d")
    ]
    assert watcher.page().overflowed
    sh("touch d/again")
    assert watcher.changes() == [("created", "d/again")]

    for number in range(8):
        client.watch_files(env, "/workspace/d", exclude=[str(number)])
    assert watcher.page().overflowed
    with pytest.raises(errors.FileNotFound, match="/workspace/none"):
        client.watch_files(env, "/workspace/none")
    with pytest.raises(errors.WrongFileType):
        client.watch_files(env, "/workspace/d/again")
    with pytest.raises(errors.InvalidPath):
        client.watch_files(env, "/proc")
