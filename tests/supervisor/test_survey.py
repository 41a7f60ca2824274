import pytest

from gateway_client import InputObject
from runtime.protocol.files import ScanEntry
from supervisor.environments.transfer import survey
from supervisor.objects.settings import ObjectStorageSettings
from tests.harness.steps import calls_in

ROOTS = ["/workspace"]
INPUT = InputObject(object_key="k", sha256="0" * 64, size_bytes=1, mount_path="/workspace/d/in")


def entry(name, kind="file", size=0, escaped=False):
    return ScanEntry(path=f"/workspace/{name}", kind=kind, size=size, escaped=escaped)


@pytest.mark.parametrize(
    ("roots", "entries", "whole", "is_deleted"),
    [
        (ROOTS, [], True, True),
        (ROOTS, [entry("d")], True, True),
        (ROOTS, [entry("d/in")], True, False),
        (ROOTS, [], False, False),
        (ROOTS, [entry("d", "unreadable")], True, False),
        (ROOTS, [entry("d", "symlink")], True, False),
        (["/workspace/other"], [], True, False),
    ],
)
def test_an_input_is_deleted_only_if_its_absence_was_seen(roots, entries, whole, is_deleted):
    assert survey.survey(roots, entries, [INPUT], whole).deleted == [INPUT] * is_deleted


def test_a_real_name_wins_over_an_escaped_one():
    entries = [entry("a%0A", size=1, escaped=True), entry("a%0A", size=2)]
    found = survey.survey(ROOTS, entries, [], True)
    assert {each.path: each.size for each in found.files} == {
        "/workspace/a%0A": 2,
        "/workspace/a%0A~1": 1,
    }


def test_limits_keep_as_many_files_as_they_can():
    found = survey.Survey([entry(str(size), size=size) for size in (11, 9, 1, 2)])
    limits = ObjectStorageSettings(
        backend="directory", max_artifact_object_bytes=10, max_artifact_total_bytes=10
    )
    survey.apply_limits(found, limits)
    assert [each.size for each in found.files] == [1, 2]
    assert [each.reason for each in found.losses] == ["total_too_large", "file_too_large"]


def test_nested_roots_are_scanned_once():
    roots = ["/workspace/a/b", "/workspace/ab", "/workspace/a", "/workspace/a"]
    assert survey.outermost(roots) == ["/workspace/a", "/workspace/ab"]


def test_each_missing_input_is_not_compared_with_each_output_path():
    def calls_for(count):
        names = [f"/workspace/d/{number}" for number in range(count)]
        inputs = [INPUT.model_copy(update={"mount_path": each}) for each in names]
        assert survey.survey(names[::2], [], inputs, True).deleted == inputs[::2]
        return calls_in(survey.survey, names[::2], [], inputs, True)

    assert calls_for(200) <= 10 * calls_for(20)
