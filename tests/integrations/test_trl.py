"""TRL's trainers learn from our batches what they learn from their own."""

import math
import os
from unittest import mock

import numpy as np
import pytest
import torch

import streamshard as ss
from tests.datasets import write_samples
from tests.integrations.conftest import require
from tests.integrations.test_fine_tuning import NO_DROPOUT, loss_alone
from tests.models import save_model
from tests.raw_text import add_chat_template

ARGUMENTS = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "logging_steps": 1}
ONE_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "save_strategy": "no"}
TOKENS = [np.random.default_rng(n).integers(0, 256, 4 + n) for n in range(8)]
CHATS = [{"tokens": tokens, "learn": np.arange(len(tokens)) >= 2} for tokens in TOKENS]
PAIRS = [{"prompt": f"{7**n}?", "chosen": " yes" * (n + 1), "rejected": " no" * (4 - n)} for n in range(3)]


@pytest.fixture(autouse=True)
def one_thread():
    require("trl")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        yield
    torch.set_num_threads(threads)


@pytest.fixture
def model(tmp_path):
    name = save_model(tmp_path / "model", **NO_DROPOUT)
    add_chat_template(tmp_path / "model")
    return name


def trainer_of(kind, model, dataset, eval_dataset=None, data_collator=None, stock=False, **options):
    import trl

    from streamshard.integrations import trl as ours

    config = getattr(trl, f"{kind}Config")(f"{model}-run", **ARGUMENTS | ONE_STEP | options)
    trainer = getattr(trl if stock else ours, f"{kind}Trainer")
    return trainer(model, args=config, train_dataset=dataset, eval_dataset=eval_dataset, data_collator=data_collator)


def weights_after(trainer):
    trainer.train()
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()


def packed(folder, **options):
    transform = ss.transforms.causal_lm(mask="learn", **options)
    return ss.Dataset(
        write_samples(folder / "chats", CHATS), batch_size=3, pack=32, pack_whole=True, transform=transform
    )


@pytest.mark.parametrize("options", [{}, {"varlen": True}, {"shift": True}])
def test_packed_samples_have_the_loss_that_they_have_alone(tmp_path, model, options):
    dataset = packed(tmp_path, **options)
    single = ss.Dataset(str(tmp_path / "chats"), shuffle=False, world_size=1)
    trainer = trainer_of("SFT", model, dataset, single, per_device_eval_batch_size=1)
    expected = loss_alone(model, CHATS, mask="learn")
    assert trainer.evaluate()["eval_loss"] == expected
    assert trainer.evaluate(dataset)["eval_loss"] == expected
    assert trainer.train().training_loss == expected


def test_a_model_that_cannot_keep_packed_samples_apart_is_refused(tmp_path, model):
    import transformers

    config = transformers.BloomConfig(vocab_size=257, hidden_size=8, n_layer=1, n_head=1)
    transformers.BloomForCausalLM(config).save_pretrained(model)
    with pytest.raises(ss.SettingsError, match="BloomForCausalLM would let the samples of a packed row see"):
        trainer_of("SFT", model, packed(tmp_path)).train()


@pytest.mark.parametrize(
    "options",
    [
        {"packing": True, "max_length": 32, "dataset_kwargs": {"skip_prepare_dataset": True}},
        {"assistant_only_loss": True, "max_length": 11, "shuffle_dataset": True},
        {"padding_free": True, "completion_only_loss": True, "max_length": None, "pad_to_multiple_of": 8},
    ],
    ids=str,
)
def test_options_that_agree_with_the_dataset_are_taken(tmp_path, model, options):
    dataset = packed(tmp_path)
    assert trainer_of("SFT", model, dataset, dataset, **options).train().training_loss == loss_alone(
        model, CHATS, mask="learn"
    )


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("SFT", "packing", True),
        ("SFT", "eval_packing", True),
        ("SFT", "packing_strategy", "wrapped"),
        ("SFT", "max_length", 10),
        ("SFT", "padding_free", True),
        ("SFT", "pad_to_multiple_of", 8),
        ("SFT", "assistant_only_loss", True),
        ("SFT", "completion_only_loss", True),
        ("SFT", "dataset_text_field", "body"),
        ("SFT", "chat_template_path", "chat.jinja"),
        ("SFT", "data_collator", list),
        ("DPO", "max_length", 10),
        ("DPO", "precompute_ref_log_probs", True),
    ],
)
def test_an_option_that_would_have_no_effect_is_refused(tmp_path, model, kind, name, value):
    url = write_samples(tmp_path / "text", [{"tokens": tokens} for tokens in TOKENS])
    dataset = ss.Dataset(url, batch_size=2, transform=ss.transforms.causal_lm())
    with pytest.raises(ss.SettingsError, match=f"{name}.* would .* Dataset"):
        trainer_of(kind, model, dataset, **{name: value}).train()


def test_a_config_serves_a_second_trainer(tmp_path, model):
    first = trainer_of("SFT", model, packed(tmp_path))
    second = type(first)(model, first.args, train_dataset=first.train_dataset)
    assert second.train().training_loss == loss_alone(model, CHATS, mask="learn")


def is_finite(log_history):
    return all(math.isfinite(value) for entry in log_history for value in entry.values())


def test_a_step_with_nothing_to_learn_has_no_loss(tmp_path, model):
    source = ss.open(write_samples(tmp_path / "chats", CHATS)).truncate(2)
    dataset = ss.Dataset(source, batch_size=2, transform=ss.transforms.causal_lm(mask="learn"))
    trainer = trainer_of("SFT", model, dataset, dataset, logging_nan_inf_filter=False)
    before = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
    assert weights_after(trainer).equal(before)
    assert trainer.evaluate()["eval_loss"] == 0
    assert is_finite(trainer.state.log_history)


@pytest.mark.parametrize(("kind", "advice"), [("SFT", "causal_lm"), ("DPO", "preference")])
def test_a_dataset_without_its_transform_is_refused(tmp_path, model, kind, advice):
    url = write_samples(tmp_path / "data", [{"input_ids": tokens, "labels": tokens} for tokens in TOKENS])
    with pytest.raises(ss.SettingsError, match=f"transform=ss.transforms.{advice}"):
        trainer_of(kind, model, ss.Dataset(url, batch_size=2)).train()


def stock_and_stored(folder, model, pairs):
    """TRL's own trainer with these pairs in one batch, and a dataset of the tokens that it made of them."""
    import datasets

    rows = datasets.Dataset.from_list(pairs)
    stock = trainer_of("DPO", model, rows, rows, stock=True)
    samples = [{} for _ in pairs]
    for sample, row in zip(samples, stock.train_dataset, strict=True):
        for side in ("chosen", "rejected"):
            sample[f"{side}_tokens"] = row["prompt_ids"] + row[f"{side}_ids"]
            sample[f"{side}_loss_mask"] = [0] * len(row["prompt_ids"]) + [1] * len(row[f"{side}_ids"])
    return stock, write_samples(folder, samples)


def dpo(model, url, batch_size, **options):
    dataset = ss.Dataset(url, batch_size=batch_size, transform=ss.transforms.preference())
    return trainer_of("DPO", model, dataset, dataset, **options)


def test_dpo_takes_the_step_of_trls_own_trainer_however_the_pairs_are_batched(tmp_path, model):
    stock, url = stock_and_stored(tmp_path / "pairs", model, PAIRS)
    before = torch.nn.utils.parameters_to_vector(stock.model.parameters()).detach()
    expected = weights_after(stock)
    assert (expected - before).abs().max() > 1e-3
    ours = dpo(model, url, 2, gradient_accumulation_steps=2)
    torch.testing.assert_close(weights_after(ours), expected)
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-3)


def masked_pair(chosen, rejected, prompt):
    sides = {"chosen": chosen, "rejected": rejected}
    masks = {f"{side}_loss_mask": np.arange(len(tokens)) >= prompt for side, tokens in sides.items()}
    return {f"{side}_tokens": tokens for side, tokens in sides.items()} | masks


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_pair_with_an_empty_answer_adds_nothing(tmp_path, model, batch_size):
    whole = [masked_pair(TOKENS[n], TOKENS[7 - n], 2) for n in range(2)]
    empty = masked_pair(TOKENS[0], TOKENS[7], len(TOKENS[0]))
    alone = dpo(model, write_samples(tmp_path / "whole", whole), 2)
    url = write_samples(tmp_path / "all", [whole[0], empty, whole[1]])
    trainer = dpo(model, url, batch_size, gradient_accumulation_steps=3 // batch_size)
    torch.testing.assert_close(weights_after(trainer), weights_after(alone))
    output = trainer.predict(trainer.train_dataset)
    assert output.metrics["test_loss"] == pytest.approx(alone.evaluate()["eval_loss"], rel=1e-3)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(output.metrics["test_loss"], rel=1e-3)
    assert output.label_ids[:, 0].tolist() == [TOKENS[n][0] for n in (0, 7, 0, 7, 1, 6)]
    assert is_finite(trainer.state.log_history)


def test_a_resume_without_its_reference_model_is_refused(tmp_path, model):
    url = write_samples(tmp_path / "pairs", [masked_pair(TOKENS[0], TOKENS[7], 2)])
    options = {"sync_ref_model": True, "ref_model_sync_steps": 1, "save_strategy": "steps"}
    dpo(model, url, 1, **options).train()
    with pytest.raises(ss.SettingsError, match="sync_ref_model=True the reference model has changed"):
        dpo(model, url, 1, max_steps=2, **options).train(resume_from_checkpoint=True)


def dpo_steps(folder, model, batch_size):
    """The weights after a step on three pairs, and on one. On two ranks, those give unequal batches, and filler."""
    pairs = [{"chosen_tokens": TOKENS[n], "rejected_tokens": TOKENS[7 - n]} for n in range(3)]
    return [weights_after(dpo(model, write_samples(folder / str(n), pairs[:n]), batch_size)) for n in (3, 1)]


def test_dpo_takes_that_step_on_ranks_with_unequal_batches_or_filler(tmp_path, model, ranks):
    torch.testing.assert_close([rank.first for rank in ranks], [dpo_steps(tmp_path, model, batch_size=3)] * 2)
