"""Which folders and servers a dataset in place may read, and where credentials go."""

import json
import shutil

import fsspec
import pytest

import streamshard as ss
from tests.cli.running import output
from tests.converting.raw_files import content, write_tar, write_tars
from tests.format.forging import edit_manifest, edit_span
from tests.specified import input_folders_of


def test_a_login_is_not_stored(tmp_path, served):
    write_tar(served.folder / "a.tar", range(5))
    ss.convert(served.url.replace("://", "://me:hunter2@") + "/a.tar", tmp_path / "index", in_place=True, workers=0)
    assert input_folders_of(tmp_path / "index") == {served.url}


def name_folder(index, folder):

    def edit(manifest):
        for shard in manifest.shards:
            shard.groups[0].inputs = str(folder)

    edit_manifest(index, edit)


@pytest.mark.parametrize("way", ["up", "absolute", "link", "hidden", "server", "home", "from a server"])
def test_a_strangers_dataset_reads_only_beside_itself_unless_asked(tmp_path, tars, served, monkeypatch, way):
    index = shutil.copytree(
        tmp_path / "index", served.folder / "index" if "from" in way else tmp_path / "got" / "index"
    )
    (tmp_path / "got").mkdir(exist_ok=True)
    (tmp_path / "got" / "link").symlink_to(tmp_path / "raw")
    for name in (".hidden", "private"):
        shutil.copytree(tmp_path / "raw", tmp_path / "got" / name)
    if way == "home":
        monkeypatch.setenv("HOME", str(tmp_path / "got"))
    ways = {"up": "../../raw", "link": "../link", "hidden": "../.hidden", "server": served.url, "home": "../private"}
    name_folder(index, ways.get(way, tmp_path / "raw"))
    url = f"{served.url}/index" if "from" in way else index
    with pytest.raises(ss.SettingsError, match="inputs="):
        ss.open(url)[0]
    with pytest.raises(ss.SettingsError, match="inputs="):
        ss.merge([url], tmp_path / "merged")
    assert list(ss.open(url, inputs=tmp_path / "raw")) == tars


def test_whoever_converted_a_far_folder_may_read_it(tmp_path, monkeypatch):
    printed = output("convert", write_tars(tmp_path / "raw"), "-o", tmp_path / "a" / "b", "--in-place", "--workers", 0)
    assert f"inputs='{tmp_path / 'raw'}'" in printed
    assert ss.open(tmp_path / "a" / "b")[0]["jpg"] == content(0)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    with pytest.raises(ss.SettingsError, match="inputs="):
        ss.open(tmp_path / "a" / "b")[0]


@pytest.mark.parametrize("name", ["../private/a.tar", "ABSOLUTE", "file://ABSOLUTE", ".a.tar", "out/a.tar", "out.tar"])
def test_no_name_or_link_leads_out_of_the_inputs(tmp_path, name):
    private = tmp_path / "private" / "a.tar"
    for path in (private, tmp_path / "raw" / "a.tar", tmp_path / "raw" / ".a.tar"):
        write_tar(path, range(3))
    ss.convert(tmp_path / "raw" / "a.tar", tmp_path / "index", in_place=True, workers=0)
    edit_span(tmp_path / "index", file=name.replace("ABSOLUTE", str(private)))
    (tmp_path / "raw" / "out").symlink_to(private.parent)
    (tmp_path / "raw" / "out.tar").symlink_to(private)
    with pytest.raises(ss.StreamshardError, match="inputs' folder"):
        ss.open(tmp_path / "index", inputs=tmp_path / "raw")[0]


@pytest.mark.parametrize("start", [1 << 50, 2**64 - 2**30])
def test_a_place_far_beyond_the_end_of_an_input_is_damage(tmp_path, start):
    write_tar(tmp_path / "a.tar", range(3))
    ss.convert(tmp_path / "a.tar", tmp_path / "index", in_place=True, workers=0)
    edit_span(tmp_path / "index", start=start, file_size=2**64 - 1)
    with pytest.raises(ss.CorruptDataError):
        ss.open(tmp_path / "index")[0]


def test_links_among_the_inputs_are_followed_when_converting(tmp_path):
    write_tar(tmp_path / "blobs" / "0f", range(3))
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "a.tar").symlink_to("../blobs/0f")
    ss.convert(tmp_path / "snapshot", tmp_path / "index", in_place=True, workers=0)
    assert ss.open(tmp_path / "index")[2]["jpg"] == content(2)


def test_a_datasets_options_go_to_no_other_server(tmp_path, tars, served, proxy):
    shutil.copytree(tmp_path / "index", served.folder / "index")
    options = {"headers": {"Authorization": "Bearer secret"}}
    for server, inputs, is_sent in ((served.proxy, f"{served.url}/raw", True), (proxy, f"{proxy.endpoint}/raw", False)):
        server.set(kinds=["denied"], match="/raw/.*Bearer secret")
        with pytest.raises(ss.StreamshardError):  # Neither server has the inputs.
            ss.open(f"{served.url}/index", storage_options=options, inputs=inputs)[0]
        assert any("/raw/" in request for request in server.counts()["log"])
        assert bool(server.counts()["faults"]) == is_sent


@pytest.mark.parametrize("mark", ["#", "?"])
def test_another_server_cannot_pass_for_a_login(tmp_path, tars, served, proxy, mark):
    shutil.copytree(tmp_path / "raw", served.folder / "raw")
    index = shutil.copytree(tmp_path / "index", served.folder / "index")
    name_folder(index, f"{proxy.endpoint}{mark}@{served.url.removeprefix('http://')}/raw")
    options = {"headers": {"Authorization": "Bearer secret"}}
    assert list(ss.open(f"{served.url}/index", storage_options=options)) == tars
    assert not proxy.counts()["requests"]


def test_no_folder_is_read_through_a_chained_url_unless_asked(tmp_path, tars):
    archive = shutil.make_archive(tmp_path / "zipped", "zip", tmp_path, "index")
    name_folder(tmp_path / "index", "../raw::memory")
    for url in (f"zip://index::{archive}", tmp_path / "index"):
        with pytest.raises(ss.SettingsError, match="inputs="):
            ss.open(url)[0]
        assert list(ss.open(url, inputs=tmp_path / "raw")) == tars


def test_an_index_on_disk_passes_its_options_to_the_inputs_server(s3, served, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", served.proxy.endpoint)  # Where a request without the options would go.
    write_tar(tmp_path / "a.tar", range(5))
    fsspec.filesystem("s3", **s3.options).put_file(str(tmp_path / "a.tar"), f"{s3.url}/a.tar")
    index = tmp_path / "index"
    flags = "--in-place", "--workers", 0, "--storage-options", json.dumps(s3.options)
    assert "your storage_options" in output("convert", f"{s3.url}/a.tar", "-o", index, *flags)
    ss.add_fields(index, lambda sample: {"size": len(sample["jpg"])}, workers=0, storage_options=s3.options)
    ss.convert(index, tmp_path / "copy", workers=0, storage_options=s3.options)
    assert [one["size"] for one in ss.open(tmp_path / "copy")] == [len(content(n)) for n in range(5)]


def test_an_append_succeeds_though_the_earlier_inputs_need_consent(tmp_path, monkeypatch):
    index = tmp_path / "a" / "b"
    ss.convert(write_tars(tmp_path / "raw"), index, in_place=True, workers=0)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    write_tar(tmp_path / "later" / "a.tar", range(70, 75))
    output("convert", tmp_path / "later", "-o", index, "--in-place", "--append", "--workers", 0)
    assert [one["jpg"] for one in ss.open(index, inputs=tmp_path)] == list(map(content, range(75)))


@pytest.mark.parametrize("later, reason", [("later", "is gone"), (".later", "is hidden")])
def test_inputs_that_no_one_folder_would_hold_are_not_joined(tmp_path, tars, later, reason):
    index = tmp_path / "index"
    write_tar(tmp_path / later / "a.tar", range(70, 75))
    ss.convert(tmp_path / later, tmp_path / "other", in_place=True, type="cls=int64", index="cls", workers=0)
    raw = (tmp_path / "raw").rename(tmp_path / "moved")
    with pytest.raises(ss.SettingsError, match=reason):
        ss.convert(tmp_path / later, index, in_place=True, append=True, type="cls=int64", workers=0)
    with pytest.raises(ss.SettingsError, match=reason):
        ss.merge([tmp_path / "other", index], tmp_path / "merged")
    assert list(ss.open(index, inputs=raw)) == tars
