import json

import pytest

import streamshard as ss
from tests.inputs.converting import converted
from tests.inputs.test_webdataset import saved, tar_of

NOTES = [
    json.dumps({"width": n, "duration": n / 2 if n % 2 else n // 2, "a": {"b": f"c{n}"}}).encode() for n in range(4)
]


def tar(folder, notes=NOTES, member="json"):
    return saved(folder, tar_of([(f"{n}.{member}", note) for n, note in enumerate(notes)]))


@pytest.mark.parametrize(("member", "options"), [("json", {}), ("meta.json", {"sample_transform": dict})])
def test_a_value_in_a_json_member_becomes_a_field(tmp_path, member, options):
    width, duration, deep = (f"{member}.{name}" for name in ("width", "duration", "a.b"))
    path = tar(tmp_path, member=member)
    source = converted(path, tmp_path, index=[width, deep], length=duration, length_scale=1000, **options)
    assert source[3] == {"__key__": "3", member: NOTES[3], width: 3, duration: 1.5, deep: "c3"}
    assert source.lengths.tolist() == [0, 500, 1000, 1500]


def test_an_append_takes_the_same_values(tmp_path):
    ss.convert(tar(tmp_path), tmp_path / "out", index="json.width", workers=0)
    ss.convert(tar(tmp_path, NOTES[:2]), tmp_path / "out", append=True, workers=0)
    assert [sample["json.width"] for sample in ss.open(tmp_path / "out")] == [0, 1, 2, 3, 0, 1]


def test_a_member_that_a_transform_parsed_gains_no_field(tmp_path):
    def parse(sample):
        return {**sample, "json": json.loads(sample["json"])}

    source = converted(tar(tmp_path), tmp_path, sample_transform=parse, index="json.width")
    assert source.schema.names == ["__key__", "json"]


@pytest.mark.parametrize(
    ("note", "message"), [(b"{", "cannot be read as JSON"), (b"[]", "missing or null"), (b'{"width": "x"}', "text")]
)
def test_a_bad_member_is_a_bad_record(tmp_path, note, message):
    path = tar(tmp_path, [NOTES[0], note, NOTES[2]])
    with pytest.raises(ss.InputError, match=f"a.tar byte 1024: .*{message}"):
        converted(path, tmp_path, index="json.width")
    assert [sample["json.width"] for sample in converted(path, tmp_path, index="json.width", on_error="skip")] == [0, 2]
