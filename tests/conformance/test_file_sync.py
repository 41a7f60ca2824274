import pytest

from gateway_client import errors
from tests.harness.waiting import wait_for

pytestmark = pytest.mark.any_user


@pytest.mark.needs("non_root")
def test_a_sync_uploads_what_changed_and_the_end_uploads_only_the_rest(service, client, minio):
    inputs = [minio.put(f"/workspace/{name}", b"in", file_id=name) for name in ("edit", "gone")]
    env = service.create(input_objects=inputs)
    sh = lambda command: client.execute_command(env, command)  # noqa: E731
    sh("printf 1 | tee same grows temp edit; rm gone; mkdir shut; touch shut/f; chmod 0 shut")
    first = client.sync_outputs(env)
    names = ["edit", "grows", "same", "temp"]
    assert minio.contents(first) == {f"/workspace/{name}": b"1" for name in names}
    assert (first.deleted_paths, first.artifacts_partial) == ([], True)
    assert sh("stat -c %a shut").stdout == "0\n"
    assert client.sync_outputs(env).changed_paths == []

    sh("printf 2 >> grows; rm temp")
    second = client.sync_outputs(env)
    assert second.changed_paths == ["/workspace/grows"]
    assert second.withdrawn_artifact_ids == [first.artifacts[3].lineage]

    sh("printf 3 >> grows; printf in > edit")
    ended = client.destroy_environment(env)
    assert minio.contents(ended) == {
        "/workspace/edit": b"in",
        "/workspace/grows": b"123",
        "/workspace/same": b"1",
        "/workspace/shut/f": b"",
    }
    assert (ended.artifacts[2], ended.deleted_file_ids) == (first.artifacts[2], ["gone"])
    assert ended.withdrawn_artifact_ids == second.withdrawn_artifact_ids
    # Object keys that a sync has returned stay valid.
    assert minio.contents(first)["/workspace/grows"] == b"1"
    assert minio.contents(second)["/workspace/grows"] == b"12"


def test_half_a_checkpoint_does_not_replace_a_whole_one_but_a_log_may_grow(client, env, minio):
    client.execute_in_session(env, "printf whole > model; exec 4> log; printf 1 >&4")
    client.sync_outputs(env)
    client.execute_in_session(env, "exec 3> model; printf ha >&3; printf 2 >&4")
    during = client.sync_outputs(env)
    assert minio.contents(during) == {"/workspace/log": b"12", "/workspace/model": b"whole"}
    assert [each.reason for each in during.skipped_artifacts] == ["changing"]
    client.execute_in_session(env, "printf lf >&3; exec 3>&-")
    assert minio.contents(client.sync_outputs(env))["/workspace/model"] == b"half"


def test_a_lost_sandbox_keeps_what_was_synced_at_intervals(service, client, minio):
    env = service.create(sync_interval_seconds=1)
    client.execute_command(env, "echo hours > work")
    listing = {"Bucket": minio.bucket, "Prefix": f"{env.created.artifact_prefix}synced-"}
    wait_for(lambda: minio.s3.list_objects_v2(**listing)["KeyCount"], "a sync")
    service.delete_sandbox(env.environment_id)
    [record] = wait_for(lambda: service.usage_of(env), "the usage record", 60)
    assert (minio.contents(record), record.artifacts_lost) == (
        {"/workspace/work": b"hours\n"},
        True,
    )


def test_inputs_are_added_whole_and_keeps_the_sandboxs_work(client, env, sh, minio):
    added = [
        minio.put("/workspace/d/big", b"x" * 3_000_000, file_id="big"),
        minio.put("/workspace/run", b"echo ran", executable=True),
        minio.put("/workspace/empty", b""),
        minio.put("/workspace/fixed", b"fixed", read_only=True),
        minio.put("/skills/s/k", b"skill"),
    ]
    for _ in range(2):
        assert client.add_inputs(env, added).added_paths == [each.mount_path for each in added]
    shown = sh(
        "./run; wc -c < d/big; cat empty fixed /skills/s/k; true > fixed || echo; echo 1 >> run"
    )
    assert shown.stdout == "ran\n3000000\nfixedskill\n"

    newer = minio.put("/workspace/run", b"newer")
    for unwelcome in (newer, newer.model_copy(update={"read_only": True})):
        with pytest.raises(errors.FileExists, match="overwrite"):
            client.add_inputs(env, [unwelcome])
    for path in ("/workspace/d/big", "/skills/s/k"):
        with pytest.raises(errors.InputObjectCorrupt):
            client.add_inputs(env, [minio.put(path, b"bad", sha256="0" * 64)])
    with pytest.raises(errors.InvalidRequest, match="also the folder"):
        client.add_inputs(env, [minio.put("/skills/s", b"")])
    assert (
        sh("cat run /skills/s/k; ls -A /skills . | grep -c draft").stdout == "echo ran1\nskill0\n"
    )

    client.add_inputs(env, [newer], overwrite=True)
    client.add_inputs(env, [minio.put("/skills/s/k", b"2"), minio.put("/workspace/empty", b"3")])
    assert sh("cat run /skills/s/k empty; rm d/big").stdout == "newer23"
    ended = client.destroy_environment(env)
    assert (ended.artifacts, ended.deleted_file_ids) == ([], ["big"])


def test_a_deadline_moves_both_ways_and_the_bill_with_it(service, client):
    env = service.create(max_runtime_seconds=3, budget_snapshot={"plan": "a"})
    raised = client.extend_environment(env, 10**9, budget_snapshot={"plan": "b"})
    assert raised.max_runtime_seconds == 86_400
    job = client.start_command(env, "sleep 3; echo past; sleep 300", wait_seconds=30)
    assert job.stdout == "past\n"
    lowered = client.extend_environment(env, 1).max_runtime_seconds
    [record] = wait_for(lambda: service.usage_of(env), "the usage record")
    assert (record.runtime_seconds, record.budget_snapshot) == (lowered, {"plan": "b"})
    assert lowered > 3
    with pytest.raises(errors.EnvironmentNotRunning):
        client.extend_environment(env, 600)


@pytest.mark.any_user
def test_a_folder_in_one_inputs_way_holds_up_no_other(client, env, sh, minio):
    sh("mkdir 0")
    given = minio.put("/workspace/0", b"user")
    added = [given.model_copy(update={"mount_path": f"/workspace/{n}"}) for n in range(40)]
    with pytest.raises(errors.WrongFileType, match="/workspace/0"):
        client.add_inputs(env, added)
    assert sh("cat [1-9]*").stdout == "user" * 39
    assert client.sync_outputs(env).artifacts == []
