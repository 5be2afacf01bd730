"""Writers that meet, lose replies or are killed: on a disk, on S3, and where there is no conditional write."""

import errno
import fcntl
import json
import multiprocessing
import os
import random
import signal
import stat
import time
import uuid

import fsspec
import pytest
from botocore.exceptions import ClientError

import streamshard as ss
from streamshard.format import manifest
from streamshard.storage import conditional
from streamshard.storage.store import Store
from streamshard.writing.clean import clean
from tests.full import slow

FORK = multiprocessing.get_context("fork")


class Place:
    def __init__(self, url, options=None):
        self.url, self.options = str(url), {"storage_options": options}
        self.store = Store(url, options)

    def writer(self, ids, mode="create", **options):
        writer = ss.Writer(self.url, mode=mode, **options, **self.options)
        for one in ids:
            writer.write({"id": one})
        return writer

    def convert(self, raw, mode, **options):
        flags = {} if mode == "create" else {mode: True}
        return ss.convert(raw, self.url, workers=0, **flags, **options, **self.options)

    def ids(self):
        if not self.store.exists("manifest.pb"):
            return None
        return [one["id"] for one in ss.open(self.url, **self.options)]

    def leftovers(self):
        used = {"manifest.pb", *(one.name for one in ss.open(self.url, **self.options).manifest.shards)}
        return sorted({*self.store.listing(), *self.store.listing("unfinished")} - used)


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


@on("s3")
def test_a_creator_loses_even_to_one_with_the_same_samples(place, monkeypatch):
    first, second, encode = place.writer([1]), place.writer([1]), manifest.encode

    def overtaken(dataset):
        monkeypatch.setattr(manifest, "encode", encode)
        first.close()
        return encode(dataset)

    monkeypatch.setattr(manifest, "encode", overtaken)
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
    assert ss.open(place.url, **place.options).manifest.ancestors == (1, 2)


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
    place.store.write("manifest.pb", b"damaged")
    with pytest.raises(ss.ExistsError):
        late.close()
    with pytest.raises(ss.CorruptDataError):
        place.writer([1], "append")
    place.writer([2], "overwrite").close()
    assert place.ids() == [2]


@on("disk", "s3")
def test_clean_spares_an_open_writer_which_notices_if_it_is_not_spared(place, monkeypatch):
    monkeypatch.setattr("streamshard.writing.writer.CHUNK_SIZE", 1)
    place.writer([1]).close()
    old = set(place.store.listing()) - {"manifest.pb"}
    place.writer([2], "overwrite").close()
    spared, doomed = (place.writer(range(n, n + 4), "append", block_size=1, shard_size=1) for n in (2**40, 2**41))
    done = clean(place.url, **place.options)
    assert set(done.removed) == old
    assert any(name.startswith("shard-") for name in done.spared)
    spared.close()
    clean(place.url, unfinished=True, **place.options)
    with pytest.raises(ss.StorageError, match="removed or changed after it was written"):
        doomed.close()
    assert place.ids() == [2, *range(2**40, 2**40 + 4)]


@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
@pytest.mark.parametrize("followed", [False, True])
def test_a_publish_whose_reply_was_lost_counts_once(s3, proxied, proxy, monkeypatch, mode, followed):
    direct = Place(s3.url, s3.options)
    if mode != "create":
        direct.writer([1]).close()

    def append_meanwhile(_):
        if followed:
            direct.writer([3], "append").close()

    writer = Place(proxied.url, proxied.options).writer([2], mode)
    monkeypatch.setattr(conditional, "_pause", append_meanwhile)
    proxy.set(kinds=["lost"], match=r"PUT \S*/manifest\.pb", times=1)
    writer.close()
    assert proxy.counts()["faults"] == {"lost": 1}
    assert direct.ids() == [1] * (mode == "append") + [2] + [3] * followed


@pytest.mark.parametrize("habit", ["ignores", "not implemented", "conflict", "no quotes", "always refuses"])
def test_servers_that_treat_conditions_in_their_own_way(s3, monkeypatch, habit):
    place, plain, calls = Place(s3.url, s3.options), [], []
    files = place.store.remote.backend.files()
    call = files.call_s3

    def fail(code, status):
        reply = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
        raise OSError(code) from ClientError(reply, "PutObject")

    def server(method, **request):
        tag = request.get("IfMatch", "")
        calls.append(tag)
        if tag and habit == "not implemented":
            fail("NotImplemented", 501)
        if tag and habit == "conflict" and ("0" * 32 in tag or len(calls) % 3 == 0):
            fail("ConditionalRequestConflict", 409)
        if tag and (habit == "always refuses" or (habit == "no quotes" and '"' in tag)):
            fail("PreconditionFailed", 412)
        if tag:
            request["IfMatch"] = '"' + tag.strip('"') + '"'
        if habit == "ignores":
            request.pop("IfMatch", None)
        return call(method, **request)

    turn = conditional._lease
    monkeypatch.setattr(files, "call_s3", server)
    monkeypatch.setattr(conditional, "_pause", lambda _: None)
    monkeypatch.setattr(conditional, "_lease", lambda store: plain.append(store) or turn(store))
    first, second = place.writer([1], "append"), place.writer([2], "append")
    first.close()
    if habit == "always refuses":
        with pytest.raises(ss.StorageError, match="refuses a conditional write"):
            second.close()
        return
    second.close()
    assert (place.ids(), place.leftovers()) == ([1, 2], [])
    assert bool(plain) == (habit in ("ignores", "not implemented"))


@on("memory")
def test_the_turn_of_a_dead_writer_expires(place, monkeypatch):
    monkeypatch.setattr(conditional, "LEASE_EXPIRY", 0.1)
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


def killed(work, at_call=None, after=None):
    """Runs `work` in a process that gets SIGKILL at a storage call or after some seconds. False if it ended first."""

    def run():
        call, calls = Store.call, iter(range(10**6))

        def deadly(store, name, *rest, **named):
            if at_call in (next(calls), name.rpartition(".")[2]):
                os.kill(os.getpid(), signal.SIGKILL)
            return call(store, name, *rest, **named)

        Store.call = deadly
        work()

    process = FORK.Process(target=run)
    process.start()
    process.join(after)
    process.kill()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return bool(process.exitcode)


def check_after_kill(place, raws, mode, **moment):
    old = None if mode == "create" else [-1]
    new = [-1] * (mode == "append") + list(range(6))
    if old:
        place.writer(old).close()
    stopped = killed(lambda: place.convert(raws, mode, on_error="skip"), **moment)
    assert place.ids() in (old, new)
    # With nothing left in unfinished/, the command had ended, and running it again would be a second conversion.
    if place.ids() == old or place.store.listing("unfinished"):
        done = place.convert(raws, mode, on_error="skip")
        assert (done.samples, done.skipped) == (6, 1)
    assert place.ids() == new
    clean(place.url, **place.options)
    report = "skipped-1.jsonl" if mode == "append" else "skipped.jsonl"
    assert place.leftovers() == [report]
    assert json.loads(place.store.read(report))["record"] == "oops"
    return stopped


@pytest.fixture
def raws(tmp_path):
    return [save(tmp_path / "a.jsonl", [0, 1, 2]), save(tmp_path / "b.jsonl", [3, "oops", 4, 5])]


@pytest.mark.parametrize("mode", [pytest.param("create", marks=slow), "append", pytest.param("overwrite", marks=slow)])
def test_sigkill_at_any_moment_leaves_the_old_dataset_or_the_new(tmp_path, raws, mode):
    calls = 0
    while check_after_kill(Place(tmp_path / f"call-{calls}"), raws, mode, at_call=calls):
        calls += 1
    assert calls > 20
    start = time.monotonic()
    killed(lambda: Place(tmp_path / "timed").convert(raws, mode, on_error="skip"))
    duration, moments = time.monotonic() - start, random.Random(mode)
    for number in range(8):
        check_after_kill(Place(tmp_path / f"timed-{number}"), raws, mode, after=moments.uniform(0, duration))


@slow
@on("s3")
@pytest.mark.parametrize("mode", ["create", "append", "overwrite"])
def test_sigkill_on_s3_as_it_publishes(place, raws, mode):
    assert check_after_kill(place, raws, mode, at_call="published")


@on("disk", "s3")
def test_an_append_that_was_rebased_and_killed_is_not_made_twice(place, tmp_path, monkeypatch):
    raw = save(tmp_path / "a.jsonl", [3, "oops"])
    place.writer([1]).close()
    other = place.writer([2], "append")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("streamshard.writing.conversion._wind_up", lambda *_: signal.raise_signal(signal.SIGINT))
        place.convert(raw, "append", on_error="skip", progress=lambda _: other.close())
    place.writer([4], "append").close()
    assert place.convert(raw, "append", on_error="skip").skipped_url.endswith("skipped-2.jsonl")
    assert (place.ids(), place.leftovers()) == ([1, 2, 3, 4], ["skipped-2.jsonl"])


@on("disk")
def test_a_creator_spares_a_conversion_that_can_still_append(place, tmp_path):
    def create_meanwhile(_):
        if place.ids() is None and any(name.startswith("shard-") for name in place.store.listing()):
            place.convert(save(tmp_path / "b.jsonl", [1]), "create")

    place.convert(save(tmp_path / "a.jsonl", [2]), "append", progress=create_meanwhile)
    assert (place.ids(), place.leftovers()) == ([1, 2], [])
