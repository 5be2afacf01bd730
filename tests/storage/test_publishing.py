"""Writers that meet, lose replies or are killed: on a disk, on S3, and where there is no conditional write."""

import errno
import fcntl
import json
import multiprocessing
import os
import random
import stat
import threading
import time
import uuid

import fsspec
import pyarrow as pa
import pytest

import streamshard as ss
from tests.full import slow
from tests.internals.storage import give_up_on_locks_after
from tests.specified import manifest_of, shards_of
from tests.writing.cleaning import clean
from tests.writing.killing import killed

FORK = multiprocessing.get_context("fork")
MANIFEST = r"PUT \S*/manifest\.pb"


class Place:
    def __init__(self, url, options=None):
        self.url, self.options = str(url), {"storage_options": options}
        self.files, self.root = fsspec.core.url_to_fs(self.url, use_listings_cache=False, **options or {})

    def writer(self, ids, mode="create", **options):
        writer = ss.Writer(self.url, mode=mode, **options, **self.options)
        for one in ids:
            writer.write({"id": one})
        return writer

    def convert(self, raw, mode, **options):
        flags = {} if mode == "create" else {mode: True}
        return ss.convert(raw, self.url, workers=0, **flags, **options, **self.options)

    def names(self):
        """The path of each file in the dataset's folder."""
        return {path.removeprefix(f"{self.root}/") for path in self.files.find(self.root)}

    def ids(self):
        if "manifest.pb" not in self.names():
            return None
        return [one["id"] for one in ss.open(self.url, **self.options)]

    def leftovers(self):
        used = {"manifest.pb", *(one.name for one in shards_of(self.url, **self.options))}
        return sorted(self.names() - used)


def refuse(number):
    def call(*_, **__):
        raise OSError(number, os.strerror(number))

    return call


@pytest.fixture
def place(request, tmp_path, monkeypatch):
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        return Place(s3.url, s3.options)
    if request.param == "no locks or links":
        monkeypatch.setattr(fcntl, "flock", refuse(524))
        monkeypatch.setattr(os, "link", refuse(errno.EPERM))
    return Place(f"memory://{uuid.uuid4().hex}" if request.param == "memory" else tmp_path / "out")


def on(*kinds):
    return pytest.mark.parametrize("place", kinds, indirect=True)


def save(path, ids):
    path.write_text("".join((one if isinstance(one, str) else json.dumps({"id": one})) + "\n" for one in ids))
    return path


def race(place, mode, count):
    """Each process writes its samples, and all then publish at once. Gives the exit codes; 3 is `ExistsError`."""
    barrier = FORK.Barrier(count)

    def run(number):
        writer = place.writer(range(10 * number, 10 * number + 10), mode)
        barrier.wait(60)
        try:
            writer.close()
        except ss.ExistsError:
            os._exit(3)

    processes = [FORK.Process(target=run, args=[number]) for number in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


@slow
@on("disk", "no locks or links", "s3")
def test_of_racing_creators_one_wins_and_racing_appenders_all_do(place):
    codes = race(place, "create", 3)
    assert sorted(codes) == [0, 3, 3]
    first = list(range(10 * codes.index(0), 10 * codes.index(0) + 10))
    assert place.ids() == first
    assert race(place, "append", 4) == [0] * 4
    assert place.ids()[:10] == first
    assert sorted(place.ids()[10:]) == list(range(40))
    assert place.leftovers() == []


def before_the_retry(monkeypatch, proxy, action):
    """Calls `action` when this thread first sleeps after the proxy's fault, which is before it tries again."""
    sleep, pending, thread = time.sleep, [action], threading.current_thread()

    def act_and_sleep(seconds):
        if pending and threading.current_thread() is thread and proxy.counts()["faults"]:
            pending.pop()()
        sleep(seconds)

    monkeypatch.setattr(time, "sleep", act_and_sleep)


def test_a_creator_loses_even_to_one_with_the_same_samples(s3, proxied, proxy, monkeypatch):
    first, second = (Place(one.url, one.options).writer([1]) for one in (s3, proxied))
    proxy.set(kinds=["error"], match=MANIFEST, times=1)
    before_the_retry(monkeypatch, proxy, first.close)
    with pytest.raises(ss.ExistsError):
        second.close()


@on("disk", "memory", "s3")
def test_an_append_follows_whatever_was_appended_meanwhile(place):
    writers = [place.writer(ids, "append") for ids in ([1], [1], [2.5], [])]
    unlike, text = place.writer([4], "append", index="id"), place.writer([[5]], "append")
    for writer in writers:
        writer.close()
    with pytest.raises(ss.SettingsError, match=r"another writer.*index="):
        unlike.close()
    with pytest.raises(ss.StreamshardError, match=r"[Aa]nother writer"):
        text.close()
    assert place.ids() == [1, 1, 2.5]
    assert manifest_of(place.url, **place.options).ancestors == [1, 2]


@on("disk", "s3")
def test_an_append_and_an_overwrite_that_meet_are_loud(place):
    place.writer([1]).close()
    early, late, overwrite = place.writer([2], "append"), place.writer([3], "append"), place.writer([4], "overwrite")
    reader = ss.open(place.url, **place.options)
    early.close()
    assert place.ids() == [1, 2]
    with pytest.warns(UserWarning, match="another writer"):
        overwrite.close()
    with pytest.raises(ss.StorageError, match="replaced or removed during this append"):
        late.close()
    assert place.ids() == [4]
    assert list(reader) == [{"id": 1}]


@on("disk", "s3")
def test_a_damaged_manifest_can_be_overwritten_and_nothing_else(place):
    late = place.writer([1])
    place.files.makedirs(place.root, exist_ok=True)
    place.files.pipe_file(f"{place.root}/manifest.pb", b"damaged")
    with pytest.raises(ss.ExistsError):
        late.close()
    with pytest.raises(ss.CorruptDataError):
        place.writer([1], "append")
    place.writer([2], "overwrite").close()
    assert place.ids() == [2]


@on("disk", "s3")
def test_clean_spares_an_open_writer_which_notices_if_it_is_not_spared(place):
    place.writer([1]).close()
    old = place.names() - {"manifest.pb"}
    place.writer([2], "overwrite").close()
    spared, doomed = (place.writer([], "append", block_size=1, shard_size=1) for _ in range(2))
    for writer, first in ((spared, 2**40), (doomed, 2**41)):
        writer.write_table(pa.table({"id": range(first, first + 4)}))
    done = clean(place.url, **place.options)
    assert done.removed == old
    assert done.spared and any(name.startswith("shard-") for name in place.leftovers())
    spared.close()
    clean(place.url, "--unfinished", **place.options)
    with pytest.raises(ss.StorageError, match="removed or changed after it was written"):
        doomed.close()
    assert place.ids() == [2, *range(2**40, 2**40 + 4)]


@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
@pytest.mark.parametrize("followed", [False, True])
def test_a_publish_whose_reply_was_lost_counts_once(s3, proxied, proxy, monkeypatch, mode, followed):
    direct = Place(s3.url, s3.options)
    if mode != "create":
        direct.writer([1]).close()

    def append_meanwhile():
        if followed:
            direct.writer([3], "append").close()

    writer = Place(proxied.url, proxied.options).writer([2], mode)
    before_the_retry(monkeypatch, proxy, append_meanwhile)
    proxy.set(kinds=["lost"], match=MANIFEST, times=1)
    writer.close()
    assert proxy.counts()["faults"] == {"lost": 1}
    assert direct.ids() == [1] * (mode == "append") + [2] + [3] * followed


HABITS = {
    "ignores": {"kinds": ["accepted"]},
    "not implemented": {"kinds": ["not_implemented"]},
    "conflict": {"kinds": ["conflict"], "times": 4},
    "no quotes": {"kinds": ["precondition"], "match": '"$'},
    "always refuses": {"kinds": ["precondition"]},
}


@pytest.mark.parametrize("habit", HABITS)
def test_servers_that_treat_conditions_in_their_own_way(proxied, proxy, monkeypatch, habit):
    place = Place(proxied.url, proxied.options)
    first, second = place.writer([1], "append"), place.writer([2], "append")
    proxy.set(with_header="If-Match", **HABITS[habit])
    monkeypatch.setattr(time, "sleep", lambda _: None)
    first.close()
    if habit == "always refuses":
        with pytest.raises(ss.StorageError, match="refuses a conditional write"):
            second.close()
        return
    second.close()
    assert (place.ids(), place.leftovers()) == ([1, 2], [])
    assert proxy.counts()["faults"]
    took_turns = any(".turn" in request for request in proxy.counts()["log"])
    assert took_turns == (habit in ("ignores", "not implemented"))


@on("memory")
def test_the_turn_of_a_dead_writer_expires(place, monkeypatch):
    give_up_on_locks_after(monkeypatch, 0.1)
    fsspec.filesystem("memory").pipe_file(f"{place.url}/.{'0' * 32}.turn", b"")
    place.writer([1]).close()
    assert (place.ids(), place.leftovers()) == ([1], [])


@on("disk")
def test_each_file_and_its_name_are_on_the_disk_before_the_manifest(place, monkeypatch):
    events, fsync, rename = [], os.fsync, os.replace

    def synced(descriptor):
        events.append("folder" if stat.S_ISDIR(os.fstat(descriptor).st_mode) else "file")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", synced)
    monkeypatch.setattr(os, "replace", lambda old, new: events.append(os.path.basename(new)[:5]) or rename(old, new))
    place.writer([1]).close()
    assert events[-6:] == ["file", "shard", "folder", "file", "manif", "folder"]


def check_after_kill(place, raws, mode, **moment):
    old = None if mode == "create" else [-1]
    new = [-1] * (mode == "append") + list(range(6))
    if old:
        place.writer(old).close()
    stopped = killed(lambda: place.convert(raws, mode, on_error="skip"), place.url, **moment)
    assert place.ids() in (old, new)
    # With nothing left in unfinished/, the command had ended, and running it again would be a second conversion.
    if place.ids() == old or any(name.startswith("unfinished/") for name in place.names()):
        done = place.convert(raws, mode, on_error="skip")
        assert (done.samples, done.skipped) == (6, 1)
    assert place.ids() == new
    clean(place.url, **place.options)
    report = "skipped-1.jsonl" if mode == "append" else "skipped.jsonl"
    assert place.leftovers() == [report]
    assert json.loads(place.files.cat_file(f"{place.root}/{report}"))["record"] == "oops"
    return stopped


@pytest.fixture
def raws(tmp_path):
    return [save(tmp_path / "a.jsonl", [0, 1, 2]), save(tmp_path / "b.jsonl", [3, "oops", 4, 5])]


@pytest.mark.parametrize("mode", [pytest.param("create", marks=slow), "append", pytest.param("overwrite", marks=slow)])
def test_sigkill_at_any_moment_leaves_the_old_dataset_or_the_new(tmp_path, raws, mode):
    calls = 0
    while check_after_kill(Place(tmp_path / f"call-{calls}"), raws, mode, number=calls):
        calls += 1
    assert calls > 20
    start = time.monotonic()
    assert not killed(lambda: Place(tmp_path / "timed").convert(raws, mode, on_error="skip"), tmp_path, after=60)
    duration, moments = time.monotonic() - start, random.Random(mode)
    for number in range(8):
        check_after_kill(Place(tmp_path / f"timed-{number}"), raws, mode, after=moments.uniform(0, duration))


@slow
@on("s3")
@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
def test_sigkill_on_s3_as_it_publishes(place, raws, mode):
    assert check_after_kill(place, raws, mode, change=r"\.published")


@on("disk", "s3")
def test_an_append_that_was_rebased_and_killed_is_not_made_twice(place, tmp_path):
    raw = save(tmp_path / "a.jsonl", [3, "oops"])
    place.writer([1]).close()

    def append():
        other = place.writer([2], "append")
        place.convert(raw, "append", on_error="skip", progress=lambda _: other.close())

    assert killed(append, place.url, "skipped-2")
    place.writer([4], "append").close()
    assert place.convert(raw, "append", on_error="skip").skipped_url.endswith("skipped-2.jsonl")
    assert (place.ids(), place.leftovers()) == ([1, 2, 3, 4], ["skipped-2.jsonl"])


@on("disk")
def test_a_creator_spares_a_conversion_that_can_still_append(place, tmp_path):
    def create_meanwhile(_):
        if place.ids() is None and any(name.startswith("shard-") for name in place.names()):
            place.convert(save(tmp_path / "b.jsonl", [1]), "create")

    place.convert(save(tmp_path / "a.jsonl", [2]), "append", progress=create_meanwhile)
    assert (place.ids(), place.leftovers()) == ([1, 2], [])
