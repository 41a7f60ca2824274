import contextlib
import hashlib
import os
import secrets
import shutil
import subprocess
import tempfile

import httpx
from botocore.config import Config
from botocore.session import get_session

from gateway_client import InputObject
from tests.harness.scratch import SCRATCH
from tests.harness.waiting import free_port, wait_for


class Minio:
    bucket = "exec-test"
    access_key = "exec-test-access"

    def __init__(self, folder, region=None, variables=None):
        """Without a `region`, MinIO accepts signatures for any."""
        self._variables = (variables or {}) | ({"MINIO_SITE_REGION": region} if region else {})
        self.folder = folder
        self.port = free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.secret_key = secrets.token_hex(16)
        self.s3 = get_session().create_client(
            "s3",
            endpoint_url=self.endpoint,
            region_name=region or "us-east-1",
            aws_access_key_id=self.access_key,
            aws_secret_access_key=self.secret_key,
            config=Config(signature_version="s3v4", request_checksum_calculation="when_required"),
        )

    def __enter__(self):
        self._data = tempfile.mkdtemp(prefix="exec-minio-", dir=SCRATCH or self.folder)
        self.start()
        self.s3.create_bucket(Bucket=self.bucket)
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._data)

    def start(self):
        variables = {
            "MINIO_ROOT_USER": self.access_key,
            "MINIO_ROOT_PASSWORD": self.secret_key,
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_SCANNER_SPEED": "slowest",
        }
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                ["minio", "server", "--address", f"127.0.0.1:{self.port}", self._data],
                env=os.environ | variables | self._variables | {"HOME": str(self.folder)},
                stdout=log,
                stderr=log,
            )
        wait_for(self._is_ready, "MinIO")

    def stop(self):
        self.process.kill()
        self.process.wait()

    @property
    def boto3_options(self):
        access = {"aws_access_key_id": self.access_key, "aws_secret_access_key": self.secret_key}
        return {"endpoint_url": self.endpoint, "region_name": "us-east-1", **access}

    def settings(self, endpoint=None):
        return {
            "object_storage.backend": "s3",
            "object_storage.endpoint": endpoint or self.endpoint,
            "object_storage.bucket": self.bucket,
            "object_storage.access_key": self.access_key,
            "object_storage.secret_key": self.secret_key,
        }

    def variables(self, endpoint=None):
        """The same, for a Gateway."""
        return {
            "STORAGE_BACKEND": "s3",
            "STORAGE_S3_ENDPOINT": endpoint or self.endpoint,
            "STORAGE_S3_BUCKET": self.bucket,
            "STORAGE_S3_ACCESS_KEY": self.access_key,
            "STORAGE_S3_SECRET_KEY": self.secret_key,
        }

    def put(self, mount_path, content, **fields):
        key = f"inputs/{secrets.token_hex(8)}"
        self.s3.put_object(Bucket=self.bucket, Key=key, Body=content)
        honest = {"sha256": hashlib.sha256(content).hexdigest(), "size_bytes": len(content)}
        return InputObject(**{"object_key": key, "mount_path": mount_path, **honest, **fields})

    def contents(self, ended):
        """Each artifact's bytes by its path, checked against its size and hash."""
        found = {}
        for artifact in ended.artifacts:
            content = self.s3.get_object(Bucket=self.bucket, Key=artifact.object_key)["Body"].read()
            assert len(content) == artifact.size_bytes
            assert hashlib.sha256(content).hexdigest() == artifact.sha256
            found[artifact.logical_path] = content
        assert len(found) == len(ended.artifacts)
        return found

    def _is_ready(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with contextlib.suppress(httpx.TransportError):
            return (
                httpx.get(f"{self.endpoint}/minio/health/cluster", verify=False).status_code == 200
            )
