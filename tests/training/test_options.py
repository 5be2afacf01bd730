"""Arguments of the Loader, the transforms and the collective helpers take effect, or the user is told."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import streamshard as ss
from tests.datasets import write_samples, write_tokens
from tests.integrations.conftest import require

causal_lm = ss.transforms.causal_lm


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("data"), [3] * 8)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"collate_fn": default_collate}, "not a list of samples"),
        ({"collate_fn": "pad"}, "collate_fn must be a function"),
        ({"worker_init_fn": 1}, "worker_init_fn must be a function"),
        ({"num_worker": 2}, "no num_worker. It takes num_workers"),
        ({"seed": 1}, "Pass seed= to the Dataset"),
        ({"num_workers": 2.5}, "num_workers must"),
        ({"num_workers": "2"}, "num_workers must"),
        ({"num_workers": 2, "prefetch_factor": 0}, "prefetch_factor must"),
        ({"prefetch_factor": 2}, "num_workers > 0"),
        ({"num_workers": 1, "multiprocessing_context": "thread"}, "multiprocessing_context"),
        ({"pin_memory": "false"}, "True or False"),
        ({"num_workers": 1, "persistent_workers": "no"}, "True or False"),
        ({"timeout": "1m"}, "seconds"),
        ({"generator": 7}, "seed="),
    ],
)
def test_a_wrong_option_is_refused_even_if_no_worker_would_start(url, option, message):
    with pytest.raises(ss.SettingsError, match=message):
        ss.Loader(ss.Dataset(url, batch_size=4), **option)


@pytest.mark.parametrize(
    "collate",
    [
        default_collate,
        lambda samples: pad_sequence([sample["tokens"] for sample in samples]),
        lambda samples: [sample.get("tokens") for sample in samples],
        lambda samples: [x for x, y in samples],
    ],
)
def test_a_collate_fn_for_lists_of_samples_gets_advice(url, collate):
    with pytest.raises(ss.SettingsError, match="not a list of samples"):
        list(ss.Loader(ss.Dataset(url, batch_size=4, transform=dict), collate_fn=collate))


def test_a_collate_fn_keeps_its_own_errors_and_may_take_a_list_that_a_transform_made(url):
    with pytest.raises(KeyError, match="absent"):
        list(ss.Loader(ss.Dataset(url, batch_size=4), collate_fn=lambda batch: batch["absent"]))
    dataset = ss.Dataset(url, batch_size=8, shuffle=False, transform=lambda batch: list(batch["id"]))
    assert [batch.tolist() for batch in ss.Loader(dataset, collate_fn=default_collate)] == [list(range(8))]


@pytest.mark.parametrize(
    "option", [{"timeout": 5, "num_workers": 1}, {"timeout": 5, "collate_fn": dict}, {"generator": torch.Generator()}]
)
def test_an_option_that_cannot_do_what_it_does_in_a_dataloader_warns(url, option):
    with pytest.warns(UserWarning, match=next(iter(option))):
        assert len(list(ss.Loader(ss.Dataset(url, batch_size=4), **option))) == 2


def test_wrong_arguments_of_transforms_and_helpers_are_refused(url):
    for call, message in [
        (lambda: list(ss.Dataset(url, batch_size=4, transform=causal_lm)), r"causal_lm\(\)"),
        (lambda: causal_lm(["tokens"]), "names of fields"),
        (lambda: causal_lm(mask=True), "names of fields"),
        (lambda: causal_lm(varlen="no"), "True or False"),
        (lambda: ss.distributed.loss_scale(1, [0, 1]), "process group"),
        (lambda: ss.distributed.should_stop(False, True), "process group"),
        (lambda: ss.distributed.check_agreement(ss.Dataset(url), "data"), "process group"),
    ]:
        with pytest.raises(ss.SettingsError, match=message):
            call()


def test_wrong_arguments_of_the_integrations_are_refused(url):
    require("accelerate")
    from accelerate import Accelerator

    from streamshard.integrations.accelerate import prepare
    from streamshard.integrations.fabric import setup

    loader = ss.Loader(ss.Dataset(url, batch_size=4))
    for call, message in [
        (lambda: prepare(None, loader), "Accelerator first"),
        (lambda: prepare(Accelerator(cpu=True), loader, checkpoint="no"), "True or False"),
        (lambda: setup(loader, loader), "Fabric first"),
    ]:
        with pytest.raises(ss.SettingsError, match=message):
            call()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("batching", [{}, {"pack": 4}])
@pytest.mark.parametrize(
    ("stored", "options", "learned"),
    [
        ({"labels": [-100, -100, 7]}, {}, [-100, 7]),
        ({"loss_mask": [0, 0, 1]}, {}, [-100, 7]),
        ({"labels": [-100, 6, 7], "attention_mask": [1, 1, 1]}, {}, [6, 7]),
        ({"labels": 1}, {}, [6, 7]),
        ({"labels": [-100, -100, 7], "learn": [0, 0, 1]}, {"mask": "learn"}, [-100, 7]),
    ],
)
def test_causal_lm_leaves_out_what_stored_labels_and_masks_do(tmp_path, stored, options, learned, batching):
    url = write_samples(tmp_path, [{"tokens": [5, 6, 7], **stored}])
    (batch,) = ss.Loader(ss.Dataset(url, batch_size=1, transform=causal_lm(**options), **batching))
    assert batch["labels"][0, 1:3].tolist() == learned


@pytest.mark.filterwarnings("ignore:generator sets neither")
def test_a_loader_is_a_dataloader_with_its_options(url):
    options = {"num_workers": 1, "prefetch_factor": 3, "persistent_workers": True, "timeout": 9, "pin_memory": False}
    options |= {"worker_init_fn": print, "generator": torch.Generator()}
    loader = ss.Loader(ss.Dataset(url), collate_fn=dict, multiprocessing_context="spawn", **options)
    assert {name: getattr(loader, name) for name in options} == options
    assert isinstance(loader, torch.utils.data.DataLoader)
    assert isinstance(loader.dataset, torch.utils.data.IterableDataset)
