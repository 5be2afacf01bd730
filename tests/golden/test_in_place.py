"""A dataset in place, as its first release wrote it. On a failure, mend the code and never the files."""

import json
from pathlib import Path

import streamshard as ss
from tests.cli.running import report
from tests.specified import shards_of

FOLDER = Path(__file__).parent / "version-3" / "in-place"
PINS = json.loads((FOLDER / "pins.json").read_text())


def sample(number):
    """The first twelve are from a tar, and the rest from files that were appended."""
    data = bytes([number]) * (40 + number)
    if number < 12:
        return {"__key__": str(number), "data": data, "more": data[:number] if number % 2 else None, "path": None}
    return {"__key__": None, "data": data, "more": None, "path": f"{number}.bin"}


def test_its_samples_and_fingerprint_stay():
    source = ss.open(FOLDER / "index")
    assert list(source) == list(map(sample, range(15)))
    folders = [file.inputs for shard in shards_of(FOLDER / "index") for file in (shard, *shard.groups) if file.inputs]
    assert list(dict.fromkeys(folders)) == ["../tars", "../files"]
    assert report("info", FOLDER / "index")["fingerprint"] == PINS["fingerprint"]


def test_its_cursor_goes_on():
    dataset = ss.Dataset(FOLDER / "index", batch_size=2, seed=3, with_ids=True)
    dataset.load_state_dict({"cursor": PINS["cursor"]})
    assert [batch["_id"].tolist() for batch in dataset] == PINS["rest"]
