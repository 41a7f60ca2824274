import pytest

from gateway_client.client.transport.io import finish
from gateway_client.contract import errors
from runtime.agent.records import MAX_RESULT_BYTES, Records


class Work:
    def __init__(self, data=b"out", error=None):
        self.runs, self.data, self.error = 0, data, error

    async def __call__(self):
        self.runs += 1
        if self.error:
            raise self.error
        return {}, self.data


@pytest.fixture
def journal(tmp_path):
    return str(tmp_path / "keys")


def test_a_key_runs_once_and_is_for_one_request(journal):
    records, work = Records(journal), Work()
    assert finish(records.once("k", "same", work)) == ({}, b"out")
    assert finish(records.once("k", "same", work)) == ({"replayed": True}, b"out")
    with pytest.raises(errors.IdempotencyKeyReused):
        finish(records.once("k", "other", work))
    assert work.runs == 1


def test_a_refusal_frees_its_key(journal):
    records = Records(journal)
    with pytest.raises(errors.NoSpace):
        finish(records.once("k", "f", Work(error=errors.NoSpace("full"))))
    assert finish(records.once("k", "f", Work())) == ({}, b"out")


def test_work_whose_result_is_gone_is_not_repeated(journal):
    records, work = Records(journal), Work(bytes(MAX_RESULT_BYTES))
    for key in ("old", "new"):
        finish(records.once(key, "f", work))
    for asked, key in ((records, "old"), (Records(journal), "new")):
        with pytest.raises(errors.OutcomeUnknown):
            finish(asked.once(key, "f", work))
    assert work.runs == 2
