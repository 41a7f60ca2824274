from tests.harness.daemon import Daemon, memory_of, reset_peak_memory

# The benchmark does the same with 1 GiB.
SIZE, MOST_GROWTH = 300_000_000, 150_000_000


def test_an_input_and_an_artifact_twice_the_allowed_memory_are_streamed(minio):
    item = minio.put("/workspace/in", bytes(SIZE))
    with Daemon(settings=minio.settings()) as service:
        reset_peak_memory(pid := service.process.pid)
        idle = memory_of(pid)
        environment = service.create(input_objects=[item])
        service.client.execute_command(environment, "mv in out")
        [artifact] = service.client.destroy_environment(environment).artifacts
        assert memory_of(pid) - idle < MOST_GROWTH
    stored = minio.s3.head_object(Bucket=minio.bucket, Key=artifact.object_key)
    assert (artifact.sha256, stored["ContentLength"]) == (item.sha256, SIZE)
