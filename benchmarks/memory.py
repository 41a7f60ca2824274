"""How much a large input and a large artifact raise the daemon's peak memory."""

import hashlib
import tempfile

from gateway_client import InputObject
from tests.harness.daemon import Daemon, memory_of, reset_peak_memory
from tests.harness.minio import Minio

GIB = 2**30


def round_trip_growth(minio: Minio, runtime: str, size: int) -> dict[str, int]:
    """Bytes above the idle daemon's, after each direction."""
    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        file.seek(0)
        minio.s3.put_object(Bucket=minio.bucket, Key="large", Body=file)
    item = InputObject(
        object_key="large", sha256=sha256, size_bytes=size, mount_path="/workspace/in"
    )
    with Daemon(runtime, minio.settings()) as service:
        pid = service.process.pid
        reset_peak_memory(pid)
        idle = memory_of(pid)
        environment = service.create(input_objects=[item])
        growth = {"input": memory_of(pid) - idle}
        service.client.execute_command(environment, "mv in out")
        [artifact] = service.client.destroy_environment(environment).artifacts
        growth["artifact"] = memory_of(pid) - idle
    stored = minio.s3.head_object(Bucket=minio.bucket, Key=artifact.object_key)
    assert (artifact.sha256, stored["ContentLength"]) == (sha256, size)
    return growth
