"""Fields that are stored apart or added: converting, appending, merging, reading and the tools."""

import json
import warnings

import numpy as np
import pyarrow.parquet as pq
import pytest

import streamshard as ss
from tests.cli.running import failure, fingerprint_of, output, run
from tests.datasets import ids_of, plain, write_samples
from tests.format.forging import damage_in
from tests.full import slow
from tests.internals.source import bytes_that_the_order_counts
from tests.specified import files_of_shard, records_of, shards_of
from tests.writing.cleaning import clean
from tests.writing.killing import killed

SMALL = {"block_size": 1500, "shard_size": 8000}


def sample(n, **more):
    return {
        "n": n,
        "blob": np.random.default_rng(n).bytes(100),
        "tokens": [n] * (n % 7 + 1),
        "lang": "ab"[n % 2],
    } | more


def score(n):
    return None if n % 10 == 0 else n / 2


def write(url, numbers=range(120), **options):
    write_samples(url, map(sample, numbers), **{"length": "tokens", **SMALL, **options})
    return url


def scored(url, numbers=range(120), **options):
    write(url, numbers, **options)
    ss.add_fields(
        url, {"score": list(map(score, numbers)), "cost": [n % 4 + 1 for n in numbers]}, index=["score", "cost"]
    )
    ss.add_fields(url, index="lang", workers=0)
    return url


def whole(numbers):
    return [sample(n, score=score(n), cost=n % 4 + 1) for n in numbers]


def read(source):
    return [{name: plain(value) for name, value in one.items()} for one in source]


def remove_group(url, group):
    for name in {files_of_shard(one)[group].name for one in shards_of(url)}:
        (url / name).unlink()


def damage(url, group):
    """Flips a bit in a group's first block, and returns how many samples that has."""
    file = files_of_shard(shards_of(url)[0])[group]
    first = records_of(file)[0]
    data = bytearray((url / file.name).read_bytes())
    data[first.size - 6] ^= 1
    (url / file.name).write_bytes(data)
    return first.count


def jsonl(path, samples):
    path.write_text("".join(json.dumps(one) + "\n" for one in samples))
    return path


@pytest.mark.parametrize("apart", [["blob"], ["tokens", "lang"], ["n", "blob", "tokens", "lang"]])
def test_fields_stored_apart_read_as_if_they_were_not(tmp_path, apart):
    source = ss.open(write(tmp_path, apart=apart, index="lang"))
    assert source.schema.names == ["n", "blob", "tokens", "lang"]
    assert source.lengths.tolist() == [n % 7 + 1 for n in range(120)]
    assert read(source.where("lang", "==", "b")) == [sample(n) for n in range(1, 120, 2)]
    assert read(source.select("n")) == [{"n": n} for n in range(120)]
    assert read(source.truncate(2))[5] == sample(5, tokens=[5, 5])
    assert damage_in(tmp_path) == []


@pytest.mark.parametrize(("gone", "name"), [(1, "n"), (0, "blob")])
def test_a_group_without_a_selected_field_is_not_fetched(tmp_path, gone, name):
    remove_group(write(tmp_path, apart="blob"), gone)
    assert read(ss.open(tmp_path).truncate(2).select(name)) == [{name: sample(n)[name]} for n in range(120)]
    assert {line.rpartition(": ")[2] for line in damage_in(tmp_path)} == {"the shard is missing"}


def test_a_group_stored_apart_counts_in_the_fingerprint_and_the_sizes(tmp_path):
    for name, fill in (("a", b"a"), ("b", b"b")):
        write_samples(tmp_path / name, [{"n": 1, "blob": fill * 5000}], apart="blob")
    assert fingerprint_of(tmp_path / "a") != fingerprint_of(tmp_path / "b")
    assert bytes_that_the_order_counts(tmp_path / "a") > 5000


def test_truncate_cuts_an_array_whose_length_field_is_in_another_group(tmp_path):
    write_samples(tmp_path, [{"tokens": [1] * n, "mask": [True] * n} for n in (1, 5)], length="tokens", apart="mask")
    assert read(ss.open(tmp_path).truncate(3).select("mask")) == [{"mask": [True]}, {"mask": [True] * 3}]


def test_a_cursor_goes_on_after_an_add_and_an_append(tmp_path):
    def loader(source):
        return ss.Loader(ss.Dataset(source, max_tokens=30, buffer_size=8000))

    before = loader(ss.open(write(tmp_path, apart="blob")))
    batches = iter(before)
    next(batches), next(batches)
    state, fingerprint = before.state_dict(), fingerprint_of(tmp_path)
    ss.add_fields(tmp_path, {"score": [[n / 2] * 200 for n in range(120)]})
    assert fingerprint_of(tmp_path) == fingerprint
    write_samples(tmp_path, [sample(120, score=[60.0] * 200)], mode="append")
    after = loader(ss.open(tmp_path))
    after.load_state_dict(state)
    rest = list(after)
    assert ids_of(rest, "n") == ids_of(batches, "n")
    assert all((batch["score"][:, 0] * 2 == batch["n"]).all() for batch in rest)


def test_views_and_budgets_use_added_index_fields(tmp_path):
    source = ss.open(scored(tmp_path))
    assert [one["n"] for one in source.where("score", ">", 57)] == [115, 116, 117, 118, 119]
    assert len(source.where("score", "==", None)) == 12
    assert len({one["lang"] for one in source.where("lang", "==", "a")}) == 1
    batches = list(ss.Dataset(source, max_tokens={"cost": 9}, group_by="lang"))
    assert sorted(n for batch in batches for n in batch["n"].tolist()) == list(range(120))
    assert all(batch["cost"].sum() <= 9 and len(set(batch["lang"])) == 1 for batch in batches)


def test_a_saved_plan_is_not_used_for_other_values_of_an_added_field(tmp_path):
    for shift in (0, 1):
        ss.add_fields(write(tmp_path, mode="overwrite"), {"part": [(n + shift) % 2 for n in range(120)]}, index="part")
        view = ss.open(tmp_path).where("part", "==", 0)
        assert view[0]["n"] == shift
        ss.Dataset(view, batch_size=4).save_plan()


def test_damage_costs_samples_only_in_a_selected_group(tmp_path):
    lost = damage(scored(tmp_path), 1)

    def delivered(*names):
        dataset = ss.Dataset(ss.open(tmp_path).select(*names), batch_size=40, on_corrupt="skip")
        return {n for batch in dataset for n in batch["n"].tolist()}

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert delivered("n") == set(range(120))
    with pytest.warns(UserWarning, match=f"Skipping samples 0 to {lost - 1}"):
        assert delivered("n", "score") == set(range(lost, 120))
    damage(tmp_path, 0)
    files = sum(len(files_of_shard(shard)) for shard in shards_of(tmp_path))
    assert f"2 of {files} shards are damaged, in blocks that hold {lost} of" in (failure("verify", tmp_path))


def test_a_mix_leaves_out_an_added_field_that_a_source_lacks(tmp_path):
    with_scores, without = scored(tmp_path / "a"), write(tmp_path / "b")
    for sources in ([with_scores, without], [without, with_scores]):
        assert read(ss.mix(sources))[0] == sample(0)
    assert "score" in ss.mix([with_scores, with_scores]).schema.names


def test_the_cache_serves_every_group(tmp_path):
    url = scored(tmp_path / "data", apart="blob")
    assert read(ss.open(url, cache_dir=tmp_path / "cache")) == whole(range(120))
    for group in range(4):
        remove_group(url, group)
    assert read(ss.open(url, cache_dir=tmp_path / "cache")) == whole(range(120))


def test_an_append_follows_the_groups_and_ends_blocks_as_without_added_fields(tmp_path):
    url, bare = scored(tmp_path / "a", apart="blob"), write(tmp_path / "b", apart="blob")
    write_samples(url, whole(range(120, 200)), mode="append", index="lang", **SMALL)
    write(bare, range(120, 200), mode="append")
    assert read(ss.open(url)) == whole(range(200))
    assert len(ss.open(url).where("lang", "==", "a").where("score", ">", 0)) == 80
    assert fingerprint_of(url) == fingerprint_of(bare)
    assert damage_in(url) == []
    with pytest.raises(ss.SettingsError, match=r"apart=\['n'\].*\['blob'\]"):
        ss.Writer(url, mode="append", apart="n")


@pytest.mark.parametrize("on_error", ["stop", "skip"])
@pytest.mark.parametrize(("name", "text"), [("new.jsonl", '{"n": 2}\n'), ("new.csv", "n,m\n2,3\n")])
def test_an_append_that_lacks_an_added_field_changes_nothing(tmp_path, name, text, on_error):
    url = tmp_path / "data"
    write_samples(url, [{"n": 0}, {"n": 1}])
    ss.add_fields(url, {"score": [0.5, 1.5]})
    (tmp_path / name).write_text(text)
    files = {path: path.read_bytes() for path in url.rglob("*.*")}
    with pytest.raises(ss.SettingsError, match='"score" was added'):
        ss.convert(tmp_path / name, url, append=True, workers=0, on_error=on_error)
    with pytest.raises(ss.InputError, match='"score" was added'):
        write_samples(url, [{"n": 2, "score": None}, {"n": 3}], mode="append")
    assert {path: path.read_bytes() for path in url.rglob("*.*")} == files
    ss.convert(tmp_path / name, url, lambda one: {**one, "score": 7}, append=True, workers=0)
    assert [one["score"] for one in ss.open(url)] == [0.5, 1.5, 7]


def test_a_later_file_that_lacks_an_added_field_is_named(tmp_path):
    url = tmp_path / "data"
    write_samples(url, [{"n": 0}])
    ss.add_fields(url, {"score": [0.5]})
    files = [jsonl(tmp_path / "a.jsonl", [{"n": 1, "score": None}]), jsonl(tmp_path / "b.jsonl", [{"n": 2}])]
    with pytest.raises(ss.InputError, match=r'b.jsonl line 1: "score" was added'):
        ss.convert(files, url, append=True, workers=0)


def test_an_append_is_refused_if_a_field_was_added_meanwhile(tmp_path):
    writer = ss.Writer(write(tmp_path), mode="append")
    writer.write(sample(120))
    ss.add_fields(tmp_path, {"score": list(range(120))})
    with pytest.raises(ss.StorageError, match="Fields were added"):
        writer.close()
    assert [one["score"] for one in ss.open(tmp_path)] == list(range(120))


def test_merge_joins_datasets_with_the_same_groups_only(tmp_path):
    first, second = scored(tmp_path / "a", apart="blob"), scored(tmp_path / "b", range(120, 150), apart="blob")
    assert run("merge", first, second, "-o", tmp_path / "both").exit_code == 0
    assert read(ss.open(tmp_path / "both")) == whole(range(150))
    assert damage_in(tmp_path / "both") == []
    for other, setting in ((write(tmp_path / "c", apart="blob"), "added groups"), (scored(tmp_path / "d"), "apart")):
        for pair in ([first, other], [other, first]):
            assert f"with {setting}=" in failure("merge", *pair, "-o", tmp_path / "never")
    assert not (tmp_path / "never" / "manifest.pb").exists()


def test_the_commands_show_the_fields_of_all_groups(tmp_path):
    url = scored(tmp_path / "data", apart="blob")
    facts = json.loads(output("info", url, "--json"))
    assert [(one["fields"], one["index"], one["added"]) for one in facts["groups"]] == [
        (["blob"], [], False),
        (["score", "cost"], ["score", "cost"], True),
        ([], ["lang"], True),
    ]
    assert facts["bytes"] > facts["groups"][0]["bytes"] > 120 * 100
    assert (facts["index"], set(facts["counts"])) == (["score", "cost", "lang"], {"cost", "lang"})
    assert "the index of lang" in output("info", url)
    assert json.loads(output("cat", url, "--ids", 7))["score"] == 3.5
    assert run("export", url, "-o", tmp_path / "all.parquet").exit_code == 0
    assert pq.read_table(tmp_path / "all.parquet").to_pylist() == whole(range(120))


def test_clean_removes_a_groups_files_only_when_nothing_lists_them(tmp_path):
    assert not clean(scored(tmp_path, apart="blob")).removed
    added = {file.name for one in shards_of(tmp_path) for file in one.groups[1:]}
    write(tmp_path, apart="blob", mode="overwrite")
    assert clean(tmp_path).removed == added
    assert damage_in(tmp_path) == []


def test_apart_names_stored_top_level_fields(tmp_path):
    path = jsonl(tmp_path / "in.jsonl", [{"n": 1, "meta": {"a": 2}, "other": 3}])
    assert "top-level field" in failure("convert", path, "-o", tmp_path / "a", "--apart", "meta.a", "--workers", 0)
    with pytest.raises(ss.SettingsError, match="--drop meta"):
        ss.convert(path, tmp_path / "b", apart="meta", drop="meta")
    ss.convert(path, tmp_path / "c", apart="meta", keep="n", workers=0)
    assert list(ss.open(tmp_path / "c")) == [{"n": 1, "meta": {"a": 2}}]


@pytest.mark.parametrize("file_lost", [False, True])
def test_a_restart_keeps_finished_work_whose_groups_are_all_there(tmp_path, file_lost):
    samples = [{"n": n, "text": "t" * n} for n in range(50)]
    path, url = jsonl(tmp_path / "in.jsonl", samples), tmp_path / "data"
    assert killed(lambda: ss.convert(path, url, apart="text", workers=0), url, r"\.published")
    if file_lost:
        ss.convert(path, tmp_path / "copy", apart="text", workers=0)
        (url / shards_of(tmp_path / "copy")[0].groups[0].name).unlink()
    assert ss.convert(path, url, apart="text", workers=0).reused == 50 * (not file_lost)
    assert list(ss.open(url)) == samples


@slow
def test_workers_store_the_same_groups_as_one_process(tmp_path):
    path = jsonl(tmp_path / "in.jsonl", [{"n": n, "text": "t" * n} for n in range(50)])
    for workers in (0, 2):
        ss.convert(path, tmp_path / str(workers), apart="text", workers=workers)
    assert (tmp_path / "0" / "manifest.pb").read_bytes() == (tmp_path / "2" / "manifest.pb").read_bytes()
