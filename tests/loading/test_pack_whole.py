"""Chats are packed whole by default, also beside text that is cut, in epochs and in recipes."""

import random
from collections import Counter

import numpy as np
import pytest

import streamshard as ss
from tests.datasets import long_tailed, plain, write_samples
from tests.full import slow
from tests.internals.reading import shrink
from tests.loading.test_recipes import ranks_of, take

LENGTHS = {"text": long_tailed(300, 1, longest=200), "chats": long_tailed(260, 2, longest=40), "few": [30, 7, 22]}
NAMES = list(LENGTHS)
SEEDS = [pytest.param(seed, marks=[slow] * (seed >= 2)) for seed in range(16)]
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<assistant>{% endif %}"


def write_source(url, name, ids, **options):
    """A token says which source, sample and place it is. All but the text have labels."""
    each = ((NAMES.index(name) + 1) * 10**7 + n * 1000 + np.arange(LENGTHS[name][n]) for n in ids)
    samples = ({"tokens": own} | ({} if name == "text" else {"labels": own}) for own in each)
    return write_samples(url, samples, length="tokens", block_size=2000, **options)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {name: ss.open(write_source(folder / name, name, range(len(LENGTHS[name])))) for name in NAMES}


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """Converted chats of 33 to 92 tokens."""
    folder = tmp_path_factory.mktemp("chats")
    (folder / "template.jinja").write_text(TEMPLATE)
    turns = ([{"role": "user", "content": "q" * (n + 1)}, {"role": "assistant", "content": "sure!"}] for n in range(60))
    options = {"tokenizer": "bytes", "chat": "messages", "chat_template": folder / "template.jinja", "workers": 0}
    ss.convert([{"messages": one} for one in turns], folder / "data", **options)
    return ss.open(folder / "data")


def pieces_in(steps):
    """The source, sample, first place and length of each piece."""
    found = []
    for batch in (batch for step in steps for batch in step):
        for row in np.flatnonzero(~batch["_filler"].numpy()) if "_filler" in batch else range(len(batch["tokens"])):
            lengths = batch["tokens_lengths"][row][batch["tokens_lengths"][row] > 0]
            for piece in batch["tokens"][row][: lengths.sum()].split(lengths.tolist()):
                first = int(piece[0])
                assert piece.tolist() == list(range(first, first + len(piece)))
                found.append((NAMES[first // 10**7 - 1], first % 10**7 // 1000, first % 1000, len(piece)))
    return found


def times(pieces, name):
    """How often each token of a source has come."""
    counts = Counter(
        (n, place) for own, n, first, size in pieces if own == name for place in range(first, first + size)
    )
    return [counts[n, place] for n, length in enumerate(LENGTHS[name]) for place in range(length)]


def cut_sources(pieces):
    return {name for name, sample, _, length in pieces if length < LENGTHS[name][sample] <= 40}


def cut_samples(dataset):
    lengths = dataset.source.lengths
    ids = [(batch["_id"], batch["tokens_lengths"]) for batch in dataset]
    return sum(int((sizes[own >= 0].numpy() < lengths[own[own >= 0].numpy()]).sum()) for own, sizes in ids)


def test_converted_chats_are_whole_unless_the_user_or_a_cursor_says_otherwise(chats):
    default, cutting, resumed = (
        ss.Dataset(chats, pack=100, batch_size=2, with_ids=True, pack_whole=asked) for asked in (None, False, None)
    )
    resumed.load_state_dict(cutting.state_dict())
    assert cut_samples(default) == 0 < cut_samples(cutting) == cut_samples(resumed)
    with pytest.raises(ss.CursorMismatchError, match="pack_whole was True"):
        cutting.load_state_dict(default.state_dict())


@pytest.mark.parametrize("pack_whole", [None, True])
@pytest.mark.parametrize("in_recipe", [False, True])
def test_a_chat_that_no_row_can_hold_is_refused_but_a_cursor_that_cut_it_goes_on(chats, in_recipe, pack_whole):
    def dataset(source, **options):
        source = ss.Recipe({"chats": source}, [ss.Phase(steps=9)]) if in_recipe else source
        return ss.Dataset(source, pack=64, batch_size=2, **options)

    for use in (len, list):
        with pytest.raises(ss.SettingsError, match=r'92 tokens.*where\("_length", "<=", 64\).*pack_whole=False'):
            use(dataset(chats, pack_whole=pack_whole))
    assert list(dataset(chats.where("_length", "<=", 64), pack_whole=pack_whole))
    cutting, resumed = dataset(chats, pack_whole=False), ss.Loader(dataset(chats))
    resumed.load_state_dict(cutting.state_dict(step=3))
    assert plain(list(resumed)) == plain(list(cutting))[3:]


def test_a_mask_made_elsewhere_is_whole_if_every_sample_fits_and_is_otherwise_cut_like_text(tmp_path):
    samples = ({"tokens": np.arange(n), "loss_mask": np.arange(n) > 3} for n in range(20, 50))
    url = write_samples(tmp_path, samples, length="tokens")
    assert cut_samples(ss.Dataset(url, pack=64, batch_size=2, with_ids=True)) == 0
    assert len(ss.Dataset(url, pack=45, batch_size=1)) == sum(range(20, 50)) // 45


def test_a_mask_made_elsewhere_is_whole_once_the_long_samples_are_left_out_or_shortened(tmp_path):
    samples = ({"tokens": np.arange(n), "loss_mask": np.arange(n) > 3} for n in range(20, 50))
    source = ss.open(write_samples(tmp_path, samples, length="tokens"))
    for view in (source.where("_length", "<=", 45), source.truncate(45)):
        assert cut_samples(ss.Dataset(view, pack=45, batch_size=2, with_ids=True)) == 0


@pytest.mark.parametrize("name", ["labels", "completion_mask", "assistant_masks"])
@pytest.mark.parametrize("measured_by_it", [False, True])
def test_chats_that_hugging_face_tokenized_are_whole_or_refused(tmp_path, name, measured_by_it):
    samples = ({"input_ids": np.arange(n), name: np.ones(n, np.int64)} for n in range(20, 50))
    url = write_samples(tmp_path, samples, length=name if measured_by_it else "input_ids")
    dataset = ss.Dataset(url, pack=64, batch_size=2, with_ids=True)
    assert sorted(n for batch in dataset for n in batch["_id"].flatten().tolist() if n >= 0) == list(range(30))
    with pytest.raises(ss.SettingsError, match="49 tokens"):
        len(ss.Dataset(url, pack=45, batch_size=1))


def test_a_source_need_fit_only_the_rows_of_the_phases_that_take_it(sources):
    phases = [ss.Phase(steps=5, weights={"text": 1}), ss.Phase(steps=5, weights={"chats": 1}, pack=64)]
    pieces = pieces_in(take(ranks_of(ss.Recipe(sources, phases), pack=16, batch_size=2)))
    assert "chats" in {name for name, *_ in pieces} - cut_sources(pieces)
    with pytest.raises(ss.SettingsError, match=r"phases\[1\].*40 tokens"):
        len(ss.Dataset(ss.Recipe(sources, [phases[0], ss.Phase(steps=5, weights={"chats": 1})]), pack=16, batch_size=2))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_mix_gives_every_token_once_and_every_chat_whole_across_layouts(sources, seed):
    choice, pieces, state = random.Random(seed).choice, [], None
    mixed = ss.mix(sources, by=choice(["samples", "tokens"]))
    fixed = {"pack": choice([40, 64]), "seed": seed, "shuffle": choice([True, True, False])}
    for count in (choice([1, 4]), choice([1, 9]), None):
        options = fixed | {"batch_size": choice([1, 3]), "buffer_size": choice([None, 8000])}
        loaders = ranks_of(mixed, choice([1, 2, 3]), state, **options)
        first, steps = loaders[0].step, take(loaders, count and count + 2)
        pieces += (own := pieces_in(steps[:count]))
        if count:
            assert (first, 0) in loaders[0].dataset.steps_of(own[0][1], own[0][0])
            state = loaders[0].dataset.state_dict(step=first + count)
            assert plain(take(ranks_of(mixed, len(loaders), state, **options), 2)) == plain(steps[count:])
    assert cut_sources(pieces) <= {"text"}
    assert all(set(times(pieces, name)) == {1} for name in NAMES)


def test_text_beside_chats_still_fills_its_rows_all_through_the_epoch(sources):
    batches = list(ss.Dataset(ss.mix(sources), pack=64, batch_size=1, with_ids=True, buffer_size=8000))
    is_text = np.array([batch["_source"][0, 0] == 0 for batch in batches])
    assert is_text.sum() == -(-LENGTHS["text"].sum() // 64)
    assert all(abs(part.mean() - is_text.mean()) < 0.15 for part in np.array_split(is_text, 4))


@pytest.mark.parametrize("seed", SEEDS)
def test_no_edit_of_a_recipe_cuts_repeats_or_skips_a_chat(sources, seed, monkeypatch):
    rng, pieces, state, step = random.Random(seed), [], None, 0
    choice, widths = rng.choice, [40, 64, 100]
    if seed % 2:  # Several stretches in a pass. A new view is packed anew.
        shrink(monkeypatch, "rows packed whole at once", 20)
        sources = {name: source.where("_length", ">", 0) for name, source in sources.items()}
    fixed = {"seed": seed, "pack_whole": choice([None, None, True]), "buffer_size": choice([None, 8000])}
    by = choice(["tokens", "samples"])
    for _ in range(4):
        listed = rng.sample(NAMES, choice([1, 2, 3, 3]))
        weights = [{name: choice([0, 1, 5]) for name in listed} | {choice(listed): 2} for _ in range(3)]
        lengths = [step + choice([1, 6]), choice([3, 10]), 200]
        phases = [ss.Phase(steps=n, weights=own, pack=choice(widths)) for n, own in zip(lengths, weights, strict=True)]
        recipe = ss.Recipe({name: sources[name] for name in listed}, phases, by=by)
        world_size, turns = choice([1, 2, 3]), choice([1, 1, 2])
        options = fixed | {"virtual_ranks": world_size * turns, "batch_size": choice([1, 3])}
        loaders = ranks_of(recipe, world_size, state, **options)
        first, steps = loaders[0].step, take(loaders, choice([0, 3, 7, 20]))
        pieces += (own := pieces_in(steps))
        state, step = loaders[0].state_dict(), loaders[0].step // turns
        for name in listed:
            assert loaders[0].consumed()[name]["tokens"] == sum(times(pieces, name))
        if own:
            assert (first, 0) in loaders[0].dataset.steps_of(own[0][1], own[0][0])
        again = ranks_of(recipe, world_size, state, **options)[-1:]
        assert again[0].state_dict() == state
        assert plain(take(again, 12)) == plain(take(loaders[-1:], 12))
        assert again[0].state_dict() == loaders[-1].state_dict()
    ending = ss.Recipe(sources, [ss.Phase(steps=step + 30, weights=dict.fromkeys(NAMES, 1))])
    loaders = ranks_of(ending, 1, state, pack=100, batch_size=16, **fixed)
    pieces += pieces_in(take(loaders))
    assert cut_sources(pieces) <= (set() if fixed["pack_whole"] else {"text"})
    for name in NAMES:
        assert np.ptp(times(pieces, name)) <= 1
    assert loaders[0].consumed()["chats"]["samples"] == sum(name == "chats" for name, *_ in pieces)


def test_appended_chats_come_before_any_repeat_also_when_the_rows_change(tmp_path):
    def loaders(state, pack):
        return ranks_of(ss.Recipe({"chats": tmp_path}, [ss.Phase(steps=900)]), 1, state, pack=pack, batch_size=1)

    write_source(tmp_path, "chats", range(200))
    pieces = pieces_in(take(before := loaders(None, 64), 20))
    write_source(tmp_path, "chats", range(200, 260), mode="append")
    pieces += pieces_in(take(after := loaders(before[0].state_dict(), 100), 10))
    pieces += pieces_in(take(loaders(after[0].state_dict(), 40)))
    samples = [sample for _, sample, _, _ in pieces]
    assert not cut_sources(pieces)
    assert sorted(samples[:260]) == list(range(260))
    assert sorted(samples[260:520]) == list(range(260))


def test_max_passes_counts_the_padding_of_whole_rows(tmp_path):
    url = write_samples(tmp_path, [{"tokens": np.arange(33), "labels": np.arange(33)}] * 10, length="tokens")

    def dataset(steps):
        return ss.Dataset(ss.Recipe({"chats": url}, [ss.Phase(steps=steps)], max_passes=2), pack=64, batch_size=1)

    assert len(dataset(20)) == 20
    with pytest.raises(ss.SettingsError, match="exceed max_passes=2 at step 20"):
        dataset(21)
