"""`pad={name: None}` gives values end to end and their offsets, and `truncate` keeps ends and cuts single fields."""

import io
import itertools
import wave

import numpy as np
import pytest
import torch

import streamshard as ss

ARRAYS = ["history", "times", "edges", "vector", "maybe", "maybe_vector", "labels"]
JAGGED = dict.fromkeys(ARRAYS)


def user(n):
    length = n * 7 % 11
    return {
        "n": n,
        "history": np.arange(length) + 300 * n,
        "times": np.arange(length, dtype=np.float32) / 2,
        "edges": [[n, k] for k in range(n % 4)],
        "vector": np.arange(3.0, dtype=np.float32) * n,
        "maybe": None if n % 3 == 0 else [n + 0.5] * (n % 5),
        "maybe_vector": None if n % 2 else np.array([n, 1]),
        "labels": np.full(n % 3 + 1, 5, np.uint8),
        "name": "é" * (n % 4) + f"user {n}",
        "raw": bytes(range(n % 9)),
        "events": [{"kind": k} for k in range(n % 6)],
        "wide": np.zeros((2, n % 3 + 1)),
    }


def write(url, samples, **options):
    with ss.Writer(url, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return ss.open(url)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    url = str(tmp_path_factory.mktemp("jagged") / "users")
    write(url, map(user, range(41)), length="history", block_size=2048)
    return url


@pytest.fixture
def users(url):
    return ss.open(url)


def rows(batch, name):
    offsets = batch[f"{name}_offsets"].tolist()
    assert offsets[0] == 0 and offsets[-1] == len(batch[name]) and f"{name}_lengths" not in batch
    return [batch[name][start:end].tolist() for start, end in itertools.pairwise(offsets)]


def listed(value):
    return [] if value is None else np.asarray(value).tolist()


@pytest.mark.parametrize(
    ("options", "workers"),
    [
        ({"batch_size": 1}, 0),
        ({"batch_size": 4, "pad_to_multiple_of": 8}, 1),
        ({"max_tokens": 24}, 0),
        ({"batch_size": 1, "sample_transform": dict}, 0),
        ({"batch_size": 4, "sample_transform": dict, "pad_to_multiple_of": 8}, 0),
    ],
)
@pytest.mark.usefixtures("readers")
def test_every_kind_of_array_comes_end_to_end(users, options, workers):
    loader = ss.Loader(ss.Dataset(users.select("n", *ARRAYS), pad=JAGGED, **options), num_workers=workers)
    seen = []
    for batch in loader:
        seen += (numbers := batch["n"].tolist())
        for name in ARRAYS:
            assert rows(batch, name) == [listed(user(n)[name]) for n in numbers]
        assert batch["edges"].shape[1:] == (2,)
        assert batch["maybe_valid"].tolist() == [n % 3 != 0 for n in numbers]
        assert batch["maybe_vector_valid"].tolist() == [n % 2 == 0 for n in numbers]
        assert len(batch["history"]) <= options.get("max_tokens", 99)
    assert sorted(seen) == list(range(41))
    assert loader.metrics()["padding"] == 0


@pytest.mark.usefixtures("readers")
def test_a_large_mix_goes_into_embedding_bag_and_nested_tensors(tmp_path):
    histories = [np.arange(n * 37 % 900) * 70 for n in range(1500)]
    source = write(tmp_path / "long", ({"history": one} for one in histories))
    bag = torch.nn.EmbeddingBag(63_000, 1, mode="sum", include_last_offset=True)
    torch.nn.init.ones_(bag.weight)
    dataset = ss.Dataset(ss.mix([source, source], [1, 1]), batch_size=64, pad={"history": None}, with_ids=True)
    for batch in ss.Loader(dataset, device="cpu"):
        expected = [histories[n] for n in batch["_id"]]
        assert np.array_equal(batch["history"], np.concatenate(expected))
        assert bag(batch["history"], batch["history_offsets"])[:, 0].tolist() == list(map(len, expected))
    nested = torch.nested.nested_tensor_from_jagged(batch["history"], batch["history_offsets"])
    assert nested.size(0) == len(expected)


@pytest.mark.parametrize("transform", [None, dict])
def test_the_labels_of_filler_are_ignored(users, transform):
    few = users.subset([1, 2]).select("labels")
    options = {"batch_size": 2, "world_size": 3, "pad": {"labels": None}, "sample_transform": transform}
    batches = [next(iter(ss.Dataset(few, rank=rank, **options))) for rank in range(3)]
    found = sorted((batch["_filler"].item(), set(batch["labels"].tolist())) for batch in batches)
    assert found == [(False, {5}), (False, {5}), (True, {-100})]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_normalize_gives_the_values_of_single_samples(users, size):
    names = ["times", "edges", "vector", "maybe", "maybe_vector"]
    scale = ss.transforms.normalize(users.stats, *names)
    for batch in ss.Dataset(users.select("n", *ARRAYS), batch_size=size, pad=JAGGED, transform=scale, shuffle=False):
        alone = [scale(users[n]) for n in batch["n"].tolist()]
        for name in names:
            expected = [value for sample in alone for value in listed(sample[name])]
            np.testing.assert_allclose(np.ravel(batch[name].numpy()), np.ravel(expected), atol=1e-6)


def test_windows_lie_end_to_end_too(users):
    view = users.select("vector").windows({"vector": [0, 1]}, by=None)
    batch = next(iter(ss.Dataset(view, batch_size=2, shuffle=False, pad={"vector": None})))
    assert rows(batch, "vector") == [[listed(user(n + step)["vector"]) for step in (0, 1)] for n in (0, 1)]


def png(shade):
    file = io.BytesIO()
    pytest.importorskip("PIL.Image").new("RGB", (8, 8), (shade,) * 3).save(file, "PNG")
    return file.getvalue()


def wav(frames):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(np.full(frames, 2**14, "<i2").tobytes())
    return file.getvalue()


@pytest.mark.parametrize(("size", "transform", "mono"), [(1, None, True), (4, None, False), (4, dict, True)])
def test_decoded_fields_are_jagged_and_lose_the_rows_that_fail(tmp_path, size, transform, mono):
    pytest.importorskip("soxr")
    tiles = [None, [], [png(2)], [png(3), b"broken"], [png(4)] * 3, [png(5)] * 2]
    samples = ({"n": n, "tiles": one, "sound": wav(8 * n + 8), "labels": [n] * n} for n, one in enumerate(tiles))
    source = write(tmp_path / "media", samples)
    decode = {"tiles": ss.decode.Image(4), "sound": ss.decode.Audio(8000, mono=mono)}
    options = {"decode": decode, "pad": dict.fromkeys([*decode, "labels"]), "sample_transform": transform}
    with pytest.warns(UserWarning):
        batches = list(ss.Dataset(source, batch_size=size, on_error="skip", **options))
    seen = {}
    for batch in batches:
        if batch["_filler"].all():
            assert rows(batch, "labels") == [[-100] * 3]
        else:
            seen |= zip(
                batch["n"].tolist(), zip(*(rows(batch, name) for name in options["pad"]), strict=True), strict=True
            )
    assert sorted(seen) == [0, 1, 2, 4, 5]
    for n, (images, sound, labels) in seen.items():
        assert images == np.full((len(tiles[n] or ()), 3, 4, 4), n).tolist()
        assert sound == [0.5 if mono else [0.5, 0.5]] * (8 * n + 8)
        assert labels == [n] * n


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad": {"n": None}}, "does not hold one"),
        ({"pad": {"name": None}}, "does not hold one"),
        ({"pad": {"raw": None}, "decode": {"raw": ss.decode.Image(4)}}, "does not hold one"),
        ({"pad": {"wide": None}}, r"no other may vary, but its samples are \[2, any\]"),
        ({"pad": {"absent": None}}, "not a field"),
        ({"pad": None}, "In a dict, None"),
        ({"pack": 16}, "does not go with pack"),
        ({"batch_size": None}, "needs batch_size"),
        ({"transform": ss.transforms.causal_lm("history")}, "it is jagged"),
        ({"pad": {"labels": None}, "transform": ss.transforms.causal_lm("history")}, "it is jagged"),
    ],
)
def test_what_cannot_be_jagged_is_refused_at_once(users, options, message):
    with pytest.raises(ss.SettingsError, match=message):
        ss.Dataset(users, **{"batch_size": 4, "pad": {"history": None}} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_transform": lambda one: {"history": one["wide"]}}, "no other may vary"),
        ({"sample_transform": lambda one: {"history": one["n"]}}, "does not hold one"),
        ({"sample_transform": lambda one: {**one, "history_offsets": 1}}, "also a field"),
        ({"transform": lambda batch: ss.transforms.causal_lm("history")(batch)}, "it is jagged"),
    ],
)
def test_what_only_a_batch_shows_is_refused_then(users, options, message):
    with pytest.raises(ss.SettingsError, match=message):
        list(ss.Dataset(users, batch_size=4, pad={"history": None}, **options))


def test_causal_lm_drops_a_stored_jagged_field_with_its_offsets(users):
    source = users.select("history", "edges")
    dataset = ss.Dataset(source, batch_size=8, pad={"edges": None}, transform=ss.transforms.causal_lm("history"))
    assert set(next(iter(dataset))) == {"input_ids", "attention_mask", "labels"}


def test_truncate_keeps_the_end_with_the_arrays_along_it(users):
    view = users.truncate(6).truncate(4, keep="end").truncate(2, "times")
    for n, sample in enumerate(view):
        assert listed(sample["history"]) == listed(user(n)["history"][:6][-4:])
        assert listed(sample["times"]) == listed(user(n)["times"][:6][-4:][:2])
        assert listed(sample["edges"]) == user(n)["edges"]
    assert view.lengths.tolist() == np.minimum(users.lengths, 4).tolist()
    later = users.truncate(5, "times", "end").truncate(3, keep="end").select("times")
    assert [listed(one["times"]) for one in later] == [listed(user(n)["times"][-3:]) for n in range(41)]


@pytest.mark.parametrize("name", ["history", "times", "edges", "maybe", "vector", "name", "raw", "events"])
@pytest.mark.parametrize(("keep", "span"), [("start", slice(2)), ("end", slice(-2, None))])
def test_truncate_cuts_one_field_alone(users, name, keep, span):
    view = users.truncate(2, field=name, keep=keep)
    for sample, whole in zip(view, users, strict=True):
        np.testing.assert_equal(sample, whole | {name: None if whole[name] is None else whole[name][span]})
    assert view.lengths.max() == (2 if name == "history" else 10)
    assert sum(len(batch["n"]) for batch in ss.Dataset(view, max_tokens=20)) == 41


def test_a_cursor_knows_which_cuts_were_made(users):
    views = [users.truncate(4), users.truncate(4, keep="end"), users.truncate(4, "times"), users.truncate(4, "history")]
    for first, second in itertools.permutations(views, 2):
        state = ss.Dataset(first, batch_size=4).state_dict()
        ss.Dataset(first, batch_size=4).load_state_dict(state)
        with pytest.raises(ss.StreamshardError):
            ss.Dataset(second, batch_size=4).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "last"}, "keep must be one of"),
        ({"field": "absent"}, "no field of"),
        ({"field": "n"}, "has no length"),
        ({"field": "events.kind"}, 'lies in the list "events"'),
    ],
)
def test_truncate_refuses_bad_arguments(users, options, message):
    with pytest.raises(ss.SettingsError, match=message):
        users.truncate(4, **options)


def test_a_recipe_file_takes_a_list_of_cuts(url, tmp_path):
    cuts = "[{length: 3, keep: end}, {length: 1, field: times}]"
    text = f"sources:\n  users: {{url: {url}, truncate: {cuts}}}\nphases:\n  - {{steps: 2, weights: {{users: 1}}}}\n"
    (tmp_path / "recipe.yaml").write_text(text)
    sample = ss.Recipe.load(tmp_path / "recipe.yaml").sources["users"][1]
    assert (listed(sample["history"]), listed(sample["times"])) == ([304, 305, 306], [2.0])
