"""A recipe through workers, a stock DataLoader, damaged data and several ranks."""

import itertools
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import streamshard as ss
from tests.datasets import long_tailed, plain, write_tokens
from tests.full import slow
from tests.loading.test_skipping import damage
from tests.processes import run_on_ranks
from tests.specified import blocks_of

pytestmark = pytest.mark.filterwarnings(
    "ignore:Each of these|This DataLoader will create|Skipping|This iteration is empty"
)
STEPS = 31
KINDS = [{"pack": 64, "batch_size": 2}, {"batch_size": 4}, {"max_tokens": 300, "buffer_size": 4000}]


@pytest.fixture
def urls(tmp_path):
    return {
        name: write_tokens(tmp_path / name, long_tailed(300, n, 60), first_id=1000 * n, block_size=2000)
        for n, name in enumerate("ab")
    }


def dataset_of(urls, weight=1, **options):
    phases = [ss.Phase(steps=STEPS, weights={"a": weight, "b": 1})]
    return ss.Dataset(ss.Recipe(urls, phases), **options or KINDS[0])


def edited(urls, **options):
    dataset = dataset_of(urls, 3, **options)
    dataset.load_state_dict(dataset_of(urls, **options).state_dict(step=5))
    return dataset


def with_noise(batch):
    return batch | {"noise": torch.rand(1)}


def taken(batches, count=None):
    return list(map(plain, itertools.islice(batches, count)))


@slow
@pytest.mark.parametrize(("context", "kind"), [*(("fork", kind) for kind in KINDS), ("spawn", KINDS[0])], ids=str)
def test_workers_give_the_same_batches_after_an_edit(urls, context, kind):
    options = kind | {"transform": with_noise, "sample_transform": dict}
    whole = taken(ss.Loader(edited(urls, **options)))
    assert len(whole) == STEPS - 5
    loader = ss.Loader(edited(urls, **options), num_workers=1, multiprocessing_context=context, persistent_workers=True)
    first = taken(loader, 3)
    assert taken(pickle.loads(pickle.dumps(ss.Loader(edited(urls, **options))))) == whole
    assert first + taken(loader) + taken(loader) == whole
    workers = {"num_workers": 1 if context == "spawn" else 2, "multiprocessing_context": context}
    assert taken(DataLoader(edited(urls, **options), batch_size=None, **workers)) == whole


def test_a_bare_dataset_goes_on_where_it_stopped(urls):
    whole, dataset = taken(ss.Loader(dataset_of(urls))), dataset_of(urls)
    first = taken(dataset, 3) + taken(dataset, 2)
    dataset.set_epoch(1)
    assert first + taken(dataset) + taken(dataset) == whole


@pytest.mark.parametrize("persistent", [False, True])
def test_stock_workers_never_repeat_a_recipe(urls, persistent):
    whole, dataset = taken(ss.Loader(dataset_of(urls))), dataset_of(urls)
    loader = DataLoader(dataset, batch_size=None, num_workers=2, persistent_workers=persistent)
    assert taken(loader, 3) == whole[:3]
    dataset.set_epoch(1)
    batches = iter(loader)
    with pytest.raises(ss.StreamshardError, match=r"dataset\.seek\(count\)"):
        next(batches)
    with pytest.raises(ss.StreamshardError):
        next(batches)
    assert not list(batches)
    dataset.seek(3)
    assert taken(loader) == whole[3:]
    dataset.set_epoch(2)
    assert not taken(loader)
    batches._shutdown_workers()


def test_a_loop_that_waits_for_the_next_epoch_is_told_that_none_comes(urls):
    loader = ss.Loader(dataset_of(urls))
    with pytest.raises(ss.StreamshardError, match="The recipe has ended"):
        for _ in range(2000):
            list(loader)
    assert (loader.epoch, loader.step) == (0, STEPS)


@pytest.mark.parametrize("kind", [*KINDS, {"batch_size": 1}], ids=str)
def test_skipping_loses_only_the_damaged_samples(urls, kind):
    def samples(batch):
        real = batch["tokens_lengths"] > 0
        real[batch.get("_filler", slice(0))] = False
        return sorted(batch["id"][real].tolist())

    clean = list(map(samples, edited(urls, **kind)))
    victim = next(one for batch in clean for one in batch if one < 1000)
    block = next(number for number, block in enumerate(blocks_of(urls["a"])) if victim in block.ids)
    lost = damage(Path(urls["a"]), block)
    with pytest.raises(ss.CorruptDataError):
        list(edited(urls, **kind))
    found = list(map(samples, edited(urls, on_corrupt="skip", with_ids=True, **kind)))
    assert found == [[one for one in batch if one not in lost] for batch in clean]


def disagreements(urls):
    odd, messages = dist.get_rank(), []
    plainly, moved = ss.Loader(dataset_of(urls, 3)), ss.Loader(dataset_of(urls))
    plainly.seek(5)
    moved.seek(odd)
    for holder in [edited(urls), dataset_of(urls, 1 + odd), moved, edited(urls) if odd else plainly]:
        try:
            messages.append(ss.distributed.check_agreement(holder))
        except ss.SettingsError as error:
            messages.append(str(error))
    return messages


@slow
def test_ranks_must_agree_on_the_recipe_the_step_and_the_edits(urls):
    (agreed, recipe, step, edits), other = run_on_ranks(disagreements, 2, urls)
    assert other == [None, recipe, step, edits]
    assert agreed is None
    assert "difference in recipe on rank 1" in recipe
    assert "difference in position on rank 1 (step 1" in step
    assert "difference in position on rank 1 (step 5" in edits
