"""Names, folders, globs and braces give the same files on every backend, and those that bash and pyarrow give."""

import os
import random
import shutil
import subprocess
import threading
import zipfile

import fsspec
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileSystem

import streamshard as ss
from tests.full import slow
from tests.inputs.converting import converted, files_read, samples
from tests.internals.inputs import names_in_braces

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PATHS = [
    *(f"shard-{number:02}.txt" for number in range(12)),
    *(f"part{number}.txt" for number in (8, 9, 10)),
    *("a/1.txt", "a/b/2.txt", "a/b/c/3.txt", "a-b/4.txt", "B/5.txt", "B/_6.txt", "a/.7.txt", ".hidden/8.txt"),
]
PATTERNS = [
    *("shard-{00..11}.txt", "shard-{11..00..4}.txt", "part{8..10}.txt", "{part{9,8},shard-0{1..2}}.txt"),
    *("{a,B}/*.txt", "*/*.txt", "*/b/*/*", "**/*.txt", "a/**/[23].txt", "a/.*.txt", ".h*/*", "shard-?1.txt"),
    *("shard-0[^1-7].txt", "shard-0[!1-7].txt", "[[:upper:]]/*", "part**.txt", "a{,-b}/?.txt"),
]


def write(root, paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(path)
    return root


def bash(words, folder=None):
    """What bash makes of each word."""
    script = "".join(f"echo {word}\n" for word in words)
    command, environment = [shutil.which("bash"), "-O", "globstar"], {"LC_ALL": "C"}
    done = subprocess.run(command, input=script, cwd=folder, env=environment, text=True, capture_output=True)
    return [line.split() for line in done.stdout.splitlines()]


def found(base, pattern="", options=None):
    """The files that a conversion reads, by their paths below `base`, whose password the names do not show."""
    depth = str(base).count("/") + 1
    return [name.split("/", depth)[-1] for name in files_read(f"{base}/{pattern}", storage_options=options)]


class Hosted(fsspec.AbstractFileSystem):
    """Serves a local folder. As with ftp and abfss, its paths lack the part of the URL that it needs to connect."""

    protocol, root_marker, cachable = "hosted", "/", False
    folder, version = None, "mtime"

    def __init__(self, server):
        super().__init__()
        if server != "box:p*ss@account:2121":
            raise ValueError(f"no such server: {server}")

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + (path.split("://")[1].partition("/")[2] if "://" in path else path).strip("/")

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"server": url.split("/")[2]}

    def info(self, path, **_):
        path = self._strip_protocol(path)
        about, kind = os.stat(f"{self.folder}{path}"), "directory" if os.path.isdir(f"{self.folder}{path}") else "file"
        return {"name": path, "type": kind, "size": about.st_size, "unique": about.st_ino, self.version: about.st_mtime}

    def ls(self, path, **_):
        return [self.info(f"{path.rstrip('/')}/{name}") for name in os.listdir(f"{self.folder}{path}")]

    def _open(self, path, mode="rb", **_):
        return LocalFileSystem().open(f"{self.folder}{path}", mode)


@pytest.fixture
def hosted(tmp_path, monkeypatch):
    fsspec.register_implementation("hosted", Hosted, clobber=True)
    monkeypatch.setattr(Hosted, "folder", tmp_path)
    return "hosted://box:p*ss@account:2121/data"


@pytest.fixture
def ftp(tmp_path):
    servers = pytest.importorskip("pyftpdlib.servers")
    from pyftpdlib import authorizers, handlers, ioloop

    users = authorizers.DummyAuthorizer()
    users.add_user("reader", "secret", str(tmp_path))
    handler = type("Handler", (handlers.FTPHandler,), {"authorizer": users})
    server, over = servers.FTPServer(("127.0.0.1", 0), handler, ioloop.IOLoop()), threading.Event()

    def serve():
        while not over.is_set():
            server.ioloop.loop(0.02, blocking=False)
        server.close_all()

    (thread := threading.Thread(target=serve)).start()
    yield f"ftp://reader:secret@127.0.0.1:{server.address[1]}/data"
    over.set()
    thread.join()


@pytest.fixture(params=["disk", "hosted", "ftp"])
def base(request, tmp_path):
    """The address of `tmp_path / "data"`."""
    return str(tmp_path / "data") if request.param == "disk" else request.getfixturevalue(request.param)


@slow
def test_patterns_give_what_bash_gives(tmp_path, base):
    expected = bash(PATTERNS, write(tmp_path / "data", PATHS))
    assert [found(base, pattern) for pattern in PATTERNS] == expected


@slow
def test_patterns_in_a_bucket_give_what_bash_gives(tmp_path, s3):
    root = write(tmp_path / "data", PATHS)
    fsspec.filesystem("s3", **s3.options).pipe({f"{s3.url}/{path}": b"x" for path in PATHS})
    assert [found(s3.url, pattern, s3.options) for pattern in PATTERNS] == bash(PATTERNS, root)


def test_patterns_in_an_archive_give_what_bash_gives(tmp_path):
    root = write(tmp_path / "data", PATHS)
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for path in PATHS:
            archive.write(root / path, path)
    for pattern, paths in zip(PATTERNS, bash(PATTERNS, root), strict=True):
        urls = files_read(f"zip://{pattern}::{tmp_path}/all.zip")
        assert urls == [f"zip://{path}::{tmp_path}/all.zip" for path in paths]
    assert list(converted(f"zip://part{{9..10}}.txt::{tmp_path}/all.zip", tmp_path)) == [
        {"text": "part9.txt"},
        {"text": "part10.txt"},
    ]


def test_braces_expand_as_in_bash():
    chance = random.Random(0)

    def word(depth):
        ends = chance.choice([["1", "03", "-2", "-02", "0", "10"], ["a", "e", "c"]])
        span = "..".join(chance.choices(ends, k=2)) + chance.choice(["", "", "..2", "..-3", "..0"])
        listed = ",".join(word(depth - 1) for _ in range(chance.randint(1, 3))) if depth else "x"
        return chance.choice(["", "p", f"{{{span}}}", f"{{{listed}}}", f"q{{{listed}}}{{{span}}}"])

    words = [f"_{word(2)}" for _ in range(300)] + ["_{a,b", "_a,b}", "_{1..b}", "_{}{a,b}", "_{1...3}"]
    assert [names_in_braces(one) for one in words] == bash(words)


@pytest.mark.parametrize("pattern", ["{0..99999999999}", "{0..9999}{0..9999}", "{a,b}" * 40, "{a," * 999 + "}" * 999])
def test_braces_past_the_limit_are_refused(tmp_path, pattern):
    with pytest.raises(ss.InputError, match=r"more than (1,000,000 names|64 braces)"):
        found(tmp_path, pattern)


def test_a_gap_in_braces_is_never_passed_over_in_silence(tmp_path, base):
    write(tmp_path / "data", PATHS)
    with pytest.raises(ss.InputError, match=r"shard-12\.txt: no file is there"):
        found(base, "shard-{10..13}.txt")
    with pytest.raises(ss.InputError, match=r"missing/\*\.txt: no file matches"):
        found(base, "{a,missing}/*.txt")
    assert found(base, "a/*.{csv,txt}") == ["a/1.txt"]


def test_braces_may_be_in_the_address_of_the_server(tmp_path, hosted):
    write(tmp_path / "data", ["1.txt"])
    assert samples(hosted.replace("2121", "212{1..1}")) == [{"text": "1.txt"}]


def test_a_name_that_is_there_needs_no_escaping(tmp_path, base):
    write(tmp_path / "data", ["{a,b}/1.txt", "a/2.txt", "b/3.txt", "c[1]/4.txt"])
    assert found(base, "{a,b}/*.txt") == found(base, "{a,b}") == ["{a,b}/1.txt"]
    assert found(base, "c[1]") == ["c[1]/4.txt"]


def test_links_are_followed_but_not_round_a_loop(tmp_path, base):
    root = write(tmp_path / "data", ["a/1.txt", "../elsewhere/2.txt"])
    (root / "linked").symlink_to("../elsewhere")
    assert found(base, "*/*.txt") == bash(["*/*.txt"], root)[0] == ["a/1.txt", "linked/2.txt"]
    (root / "a/up").symlink_to("..")
    (root / "linked/back").symlink_to("../data")
    assert found(base) == found(base, "**") == found(base, "**/*.txt") == ["a/1.txt", "linked/2.txt"]


def test_a_broken_link_is_named(tmp_path):
    (write(tmp_path, ["1.txt"]) / "2.csv").symlink_to("gone")
    assert found(tmp_path, "*.txt") == ["1.txt"]
    with pytest.raises(ss.InputError, match=r"2\.csv: it is a link to nothing"):
        found(tmp_path)


@pytest.mark.skipif(os.geteuid() == 0, reason="root may read everything")
def test_a_folder_that_may_not_be_read_stops_a_folder_and_a_glob(tmp_path):
    (write(tmp_path, ["a/1.txt"]) / "locked").mkdir(0)
    with pytest.raises(ss.InputError, match="locked/, which you may not read"):
        found(tmp_path, "*/*.txt")
    with pytest.raises(ss.StorageError, match="locked"):
        found(tmp_path)
    (tmp_path / "locked").rmdir()


def tables(root, paths):
    for number, path in enumerate(paths):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"id": [number]}), root / path)
    return pyarrow.dataset.dataset(root).to_table()["id"].to_pylist()


def test_a_folder_of_tables_gives_the_rows_that_pyarrow_reads(tmp_path, base):
    data = ["day=1/part-0.parquet", "day=2/part-0.parquet"]
    left = ["_temporary/0/part-0.parquet", "day=1/_temporary/part-0.parquet", ".hive-staging_1/000000_0", "_SUCCESS"]
    left += ["_tmp.-ext-10000/000000_0", "_change_data/cdc-0.parquet"]
    left += ["_spark_metadata/0", "_committed_12", "_started_12", "_metadata", "day=1/.part-0.parquet.Gx81aZ"]
    assert tables(tmp_path / "data", data + left) == [row["id"] for row in converted(base, tmp_path)] == [0, 1]
    assert tables(tmp_path / "data", [*data, "_old/part-0.parquet"]) == [0, 1]
    with pytest.warns(UserWarning, match=r"Left out .*_old/part-0\.parquet"):
        assert found(base) == data


def test_leftovers_go_but_classes_and_photos_with_an_underscore_stay(tmp_path, base):
    data = ["_background_noise_/1.png", "_other/2.png", "cat/_DSC0001.JPG"]
    left = [
        "cat/1.png~",
        "cat/#1.png#",
        "cat/._1.png",
        "__MACOSX/cat/1.png",
        "cat/@eaDir/1.png/small.jpg",
        "cat/Icon\r",
    ]
    write(tmp_path / "data", [*data, *left[: -1 if base.startswith("ftp") else None], "cat_$folder$", "cat/Thumbs.db"])
    dataset = converted(base, tmp_path)
    assert [(row["path"], row["data"]) for row in dataset] == [(path, path.encode()) for path in data]
    assert dataset.classes == ["_background_noise_", "_other", "cat"]


@pytest.mark.parametrize("left", ["a.txt.bak", "a.txt.crdownload"])
def test_a_copy_is_named_and_left_out(tmp_path, left):
    with pytest.warns(UserWarning, match=f"Left out.*{left}"):
        assert found(write(tmp_path, ["a.txt", left])) == ["a.txt"]


@pytest.mark.parametrize("left", ["b.txt.crdownload", "b.txt.part", "a.txt.aria2"])
def test_an_unfinished_download_is_refused(tmp_path, left):
    with pytest.raises(ss.InputError, match=f"{left} shows an unfinished download.*glob"):
        found(write(tmp_path, ["a.txt", left]))
    assert found(tmp_path, "*.txt") == ["a.txt"]


def test_a_glob_enters_a_tools_folder_only_by_its_name(tmp_path):
    write(tmp_path, ["a.txt", "_temporary/a.txt"])
    assert found(tmp_path, "**/*.txt") == ["a.txt"]
    assert found(tmp_path, "_temporary/*.txt") == found(tmp_path, "**/_temporary/*") == ["_temporary/a.txt"]


@pytest.mark.parametrize(
    "paths",
    [
        ["train.txt", "test.txt"],
        ["wiki.train.txt", "wiki.valid.txt"],
        ["train/0.txt", "val/0.txt"],
        ["d/train-0-of-1.txt", "d/test-0-of-1.txt"],
    ],
)
def test_a_folder_of_splits_is_joined_only_by_a_glob(tmp_path, paths):
    root = write(tmp_path / "data", paths)
    with pytest.raises(ss.InputError, match=r"several splits.*'folder/\*\*'"):
        converted(root, tmp_path)
    assert len(converted(root / "**", tmp_path)) == 2


@pytest.mark.parametrize(
    "paths",
    [["train-0.txt", "train-1.txt"], ["train.txt", "test_tubes.txt"], ["split=train/0.txt", "split=test/0.txt"]],
)
def test_a_folder_that_loses_no_split_is_converted(tmp_path, paths):
    assert len(converted(write(tmp_path / "data", paths), tmp_path)) == 2


def reused_after(change, url, folder, out, options=None):
    """How many samples of a.jsonl are kept from a stopped conversion of its folder, if it is then given by name."""
    folder.mkdir(exist_ok=True)
    (folder / "a.jsonl").write_text('{"id": 1}\n')
    (folder / "b.jsonl").write_text('{"id": 2]\n')
    with pytest.raises(ss.InputError, match=r"b\.jsonl"):
        ss.convert(url, out, workers=0, storage_options=options)
    (folder / "b.jsonl").write_text('{"id": 2}\n')
    change(folder / "a.jsonl")
    return ss.convert([f"{url}/a.jsonl", f"{url}/b.jsonl"], out, workers=0, storage_options=options).reused


def test_work_on_a_file_is_kept_until_the_file_changes(tmp_path, base):
    assert reused_after(lambda path: None, base, tmp_path / "data", tmp_path / "same") == 1
    assert reused_after(lambda path: os.utime(path, (10**9, 10**9)), base, tmp_path / "data", tmp_path / "other") == 0


@pytest.mark.parametrize("key", ["blob_id", "sha", "generation", "modificationTime"])
def test_a_stopped_conversion_goes_on_whatever_the_backend_calls_a_version(tmp_path, hosted, monkeypatch, key):
    monkeypatch.setattr(Hosted, "version", key)
    root = write(tmp_path / "data", ["b.jsonl"])
    (root / "a.jsonl").write_text('{"id": 1}\n')
    (root / "b.jsonl").write_text('{"id": 2]\n')
    with pytest.raises(ss.InputError):
        ss.convert(hosted, tmp_path / "out", workers=0)
    (root / "b.jsonl").write_text('{"id": 2}\n')
    assert ss.convert(hosted, tmp_path / "out", workers=0).reused == 1


@slow
@pytest.mark.parametrize("backend", ["hub", "gcs"])
def test_the_hub_and_google_storage_give_what_bash_gives_and_lasting_versions(request, tmp_path, backend):
    pytest.importorskip({"hub": "huggingface_hub", "gcs": "gcsfs"}[backend])
    place, some = request.getfixturevalue(backend), ["part{8..10}.txt", "*/*.txt", "**/[23].txt"]
    expected = bash(some, write(place.folder, PATHS))
    assert [found(place.url, one, place.options) for one in some] == expected
    for name, change, reused in [
        ("same", lambda path: None, 1),
        ("other", lambda path: path.write_text('{"id": 3}\n'), 0),
    ]:
        url = f"{place.url}/{name}"
        assert reused_after(change, url, place.folder / name, tmp_path / name, place.options) == reused


def test_braces_name_files_on_a_web_server(served):
    write(served.folder, PATHS)
    assert found(served.url, "part{8..10}.txt") == ["part8.txt", "part9.txt", "part10.txt"]


@slow
def test_a_stopped_conversion_from_the_hub_goes_on(hub, tmp_path):
    pytest.importorskip("huggingface_hub")
    (hub.folder / "a.jsonl").write_text('{"id": 1}\n')
    (hub.folder / "b.jsonl").write_text('{"id": 2]\n')
    with pytest.raises(ss.InputError, match=r"b\.jsonl"):
        ss.convert(hub.url, tmp_path / "out", workers=0, storage_options=hub.options)
    (hub.folder / "b.jsonl").write_text('{"id": 2}\n')
    assert ss.convert(hub.url, tmp_path / "out", workers=0, storage_options=hub.options).reused == 1
    assert list(ss.open(tmp_path / "out")) == [{"id": 1}, {"id": 2}]
