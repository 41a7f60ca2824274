import contextlib
import json
import secrets

import pytest

from tests.harness.daemon import Daemon


@pytest.mark.parametrize(
    ("action", "keys", "verb", "status", "said"),
    [
        ("GetObject", "/threads/*", "serve", 2, "anyone may read objects under threads/"),
        ("ListBucket", "", "serve", 2, "anyone may list"),
        ("PutObject", "/*", "doctor", 1, "anyone may write objects under jobs/"),
    ],
)
def test_a_bucket_that_needs_no_credentials_is_refused(minio, action, keys, verb, status, said):
    minio.s3.create_bucket(Bucket=(bucket := f"open-{secrets.token_hex(4)}"))
    rule = {"Effect": "Allow", "Principal": "*", "Action": f"s3:{action}"}
    rule["Resource"] = f"arn:aws:s3:::{bucket}{keys}"
    policy = {"Version": "2012-10-17", "Statement": [rule]}
    minio.s3.put_bucket_policy(Bucket=bucket, Policy=json.dumps(policy))
    settings = minio.settings() | {"object_storage.bucket": bucket}
    with contextlib.closing(Daemon(settings=settings)) as daemon:
        daemon.process = daemon.launch(verb)
        assert (daemon.process.wait(20), said in daemon.log_text()) == (status, True)
    assert "Contents" not in minio.s3.list_objects_v2(Bucket=bucket)
