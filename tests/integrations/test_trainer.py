"""The Trainer in one process: how many steps it makes, how it evaluates, and what it says of arguments."""

import math

import pytest
import torch

import streamshard as ss
from tests.datasets import long_tailed, write_samples, write_tokens
from tests.integrations.conftest import require
from tests.integrations.test_attention import LENGTHS, SAMPLES, loss_alone, make_model

causal_lm = ss.transforms.causal_lm


@pytest.fixture
def make(tmp_path):
    require("transformers", "accelerate")
    import transformers

    from streamshard.integrations.transformers import Trainer

    def trainer(train=None, model=None, given=(), **options):
        quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "per_device_eval_batch_size": 4}
        arguments = transformers.TrainingArguments(tmp_path / "run", use_cpu=True, **quiet | options)
        return Trainer(model or make_model("llama", "sdpa"), arguments, train_dataset=train, **dict(given))

    return trainer


@pytest.fixture
def url(tmp_path):
    return write_samples(tmp_path / "data", [{"tokens": tokens} for tokens in SAMPLES])


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def forward(self, id, **_):
        self.seen.append(id.tolist())
        return {"loss": self.weight.square()}


def changing_epochs(tmp_path, first_is):
    """A Dataset whose first epoch is the longest or the shortest of three, with the batches of those."""
    parts = [ss.open(write_tokens(tmp_path / str(n), long_tailed(20, n, 100))) for n in range(2)]
    source = ss.mix(parts, weights=[3, 1], by="tokens")
    for seed in range(100):
        dataset, lengths = ss.Dataset(source, max_tokens=200, seed=seed, order=1), []
        for epoch in range(3):
            dataset.set_epoch(epoch)
            lengths.append(len(dataset))
        if lengths[0] == first_is(lengths) and lengths[0] not in lengths[1:]:
            dataset.set_epoch(0)
            loader = ss.Loader(dataset)
            return dataset, [[batch["id"].tolist() for batch in loader] for _ in range(3)]
    raise AssertionError("No seed gives such epochs.")


def test_max_steps_is_reached_though_later_epochs_are_shorter(tmp_path, make):
    dataset, epochs = changing_epochs(tmp_path, max)
    steps = 3 * len(epochs[0])
    trainer = make(dataset, Counting(), max_steps=steps)
    assert trainer.train().global_step == len(trainer.model.seen) == steps


@pytest.mark.parametrize("first_is", [min, max])
@pytest.mark.parametrize("count", [3, 2.5])
def test_num_train_epochs_gives_those_epochs_and_a_schedule_that_ends_with_them(tmp_path, make, first_is, count):
    dataset, (first, second, third) = changing_epochs(tmp_path, first_is)
    trainer = make(dataset, Counting(), num_train_epochs=count)
    trainer.train()
    assert trainer.model.seen == first + second + (third if count == 3 else third[: -(-len(third) // 2)])
    assert trainer.lr_scheduler.get_last_lr()[0] == 0


def test_a_resume_with_larger_batches_finishes_its_epochs(tmp_path, make):
    url = write_tokens(tmp_path / "ids", [1] * 24)
    options = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 18}
    before = make(ss.Dataset(url, batch_size=2), Counting(), **options)
    before.train()
    after = make(ss.Dataset(url, batch_size=4), Counting(), **options)
    after.train(resume_from_checkpoint=str(tmp_path / "run" / "checkpoint-18"))
    seen = [sample for batch in before.model.seen[:18] + after.model.seen for sample in batch]
    assert sorted(seen) == sorted(list(range(24)) * 2)


EVALUATED = {
    "single samples": {"shuffle": False, "world_size": 1},
    "single samples with causal_lm": {"shuffle": False, "world_size": 1, "transform": causal_lm()},
    "padded": {"batch_size": 4, "transform": causal_lm()},
    "budget": {"max_tokens": 24, "transform": causal_lm()},
    "packed": {"batch_size": 1, "pack": 24, "pack_whole": True, "transform": causal_lm()},
    "varlen": {"batch_size": 4, "transform": causal_lm(varlen=True)},
}


@pytest.mark.parametrize("training", [None, "padded", "packed"])
@pytest.mark.parametrize("way", EVALUATED)
def test_the_evaluation_loss_is_the_mean_over_all_tokens(make, url, training, way):
    trainer = make(training and ss.Dataset(url, **EVALUATED[training]))
    assert trainer.evaluate(ss.Dataset(url, **EVALUATED[way]))["eval_loss"] == loss_alone("llama")


def test_evaluating_during_training_repeats_itself_and_leaves_the_training_order(make, url):
    def losses(**options):
        loader = ss.Loader(ss.Dataset(url, batch_size=2, transform=causal_lm()))
        cut = ss.Loader(ss.Dataset(url, batch_size=1, pack=8, transform=causal_lm()))
        given = {"eval_dataset": {"same": loader, "cut": cut}}
        trainer = make(loader, given=given, max_steps=5, learning_rate=0.0, logging_steps=1, **options)
        trainer.train()
        names = ("loss", "eval_same_loss", "eval_cut_loss")
        return [[entry[name] for entry in trainer.state.log_history if name in entry] for name in names]

    trained, *evaluated = losses(eval_strategy="steps", eval_steps=2)
    assert trained == losses()[0]
    assert [(len(each), len(set(each))) for each in evaluated] == [(3, 1), (3, 1)]


@pytest.mark.filterwarnings("error:pack_whole")
def test_single_samples_that_are_too_long_for_the_model_are_cut_as_in_training(make, url):
    packed = ss.Dataset(url, batch_size=2, pack=8, shuffle=False, transform=causal_lm())
    trainer = make(packed, make_model("gpt2", "sdpa", n_positions=8))
    loss = trainer.evaluate(ss.Dataset(url, **EVALUATED["single samples"]))["eval_loss"]
    assert loss == pytest.approx(trainer.evaluate(packed)["eval_loss"])


@pytest.mark.parametrize("way", EVALUATED)
def test_each_sample_is_predicted_once_in_stored_order(make, url, way):
    trainer = make(ss.Dataset(url, **EVALUATED["packed"]))
    output = trainer.predict(ss.Dataset(url, **EVALUATED[way]))
    assert output.predictions.shape == (len(LENGTHS), max(LENGTHS), 100)
    assert [row[row >= 0].tolist() for row in output.label_ids] == [tokens.tolist() for tokens in SAMPLES]
    for logits, tokens in zip(output.predictions, SAMPLES, strict=True):
        alone = trainer.model(tokens[None]).logits[0].detach()
        torch.testing.assert_close(torch.tensor(logits[: len(tokens)]), alone, atol=1e-4, rtol=1e-4)


def test_batches_that_are_kept_apart_in_the_predictions_are_in_stored_order(make, url):
    output = make(eval_do_concat_batches=False).predict(ss.Dataset(url, **EVALUATED["budget"]))
    rows = [row[row >= 0].tolist() for batch in output.label_ids for row in batch]
    assert rows == [tokens.tolist() for tokens in SAMPLES]


def test_samples_longer_than_a_packed_row_have_metrics_but_no_prediction(make, url):
    cut = ss.Dataset(url, batch_size=2, pack=8, transform=causal_lm())
    trainer = make(given={"compute_metrics": lambda rows: {"tokens": rows.label_ids.size}})
    assert trainer.evaluate(cut)["eval_tokens"] == 8 * math.ceil(sum(LENGTHS) / 8)
    with pytest.raises(ss.SettingsError, match="predict gives a row for each sample"):
        trainer.predict(cut)


@pytest.mark.parametrize(
    "option",
    [
        {"data_collator": list},
        {"per_device_train_batch_size": 2},
        {"auto_find_batch_size": True},
        {"data_seed": 1},
        {"dataloader_drop_last": True},
        {"train_sampling_strategy": "sequential"},
    ],
    ids=str,
)
def test_an_argument_that_would_have_no_effect_is_refused(make, url, option):
    dataset = ss.Dataset(url, **EVALUATED["padded"])
    trainer = make(dataset, given=option) if "data_collator" in option else make(dataset, **option)
    with pytest.raises(ss.SettingsError, match=f"{next(iter(option))}.* would .* Dataset"):
        trainer.train()


def test_a_tokenizer_and_arguments_that_agree_with_the_dataset_are_taken(tmp_path, make, url):
    import transformers

    from tests.models import save_tokenizer

    save_tokenizer(tmp_path / "tokenizer")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer" / "tokenizer.json"))
    dataset = ss.Dataset(url, **EVALUATED["padded"], shuffle=False, tail="drop")
    options = {"per_device_train_batch_size": 4, "data_seed": 0, "dataloader_drop_last": True, "max_steps": 1}
    trainer = make(dataset, given={"processing_class": tokenizer}, train_sampling_strategy="sequential", **options)
    assert trainer.train().training_loss == loss_alone("llama", SAMPLES[:4])


def as_input_ids(sample):
    return {"input_ids": torch.tensor(sample["tokens"]).long()}


def pad_and_label(samples):
    rows = [sample["input_ids"] for sample in samples]
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def test_a_data_collator_is_used_where_it_is_the_datasets_or_the_samples_are_single(make, url):
    dataset = ss.Dataset(url, batch_size=6, sample_transform=as_input_ids, collate=pad_and_label)
    trainer = make(dataset, given={"data_collator": pad_and_label}, max_steps=1)
    assert trainer.evaluate(ss.Dataset(url, sample_transform=as_input_ids))["eval_loss"] == loss_alone("llama")
    with pytest.raises(ss.SettingsError, match="data_collator would not be used"):
        trainer.evaluate(ss.Dataset(url, **EVALUATED["padded"]))
    assert trainer.train().training_loss == loss_alone("llama")


@pytest.mark.parametrize("way", ["packed", "varlen"])
def test_a_model_that_cannot_keep_samples_apart_is_refused_for_packed_rows(make, url, way):
    with pytest.raises(ss.SettingsError, match="BloomForCausalLM would let the samples of a packed row see"):
        make(ss.Dataset(url, **EVALUATED[way]), make_model("bloom", "eager")).train()
    with pytest.raises(ss.SettingsError, match="BloomForCausalLM would let the samples of a packed row see"):
        make(model=make_model("bloom", "eager")).evaluate(ss.Dataset(url, **EVALUATED[way]))


def test_keep_apart_false_lets_such_a_model_train_on_packed_rows(make, url):
    dataset = ss.Dataset(url, batch_size=1, pack=24, transform=causal_lm(keep_apart=False))
    assert make(dataset, make_model("bloom", "eager"), max_steps=1).train().training_loss > 0


@pytest.mark.parametrize(("size", "message"), [("cp", "Context parallelism drops"), ("sp", "Sequence parallelism")])
def test_packed_rows_are_refused_where_ranks_share_a_row(make, url, monkeypatch, size, message):
    trainer = make(ss.Dataset(url, world_size=1, **EVALUATED["packed"]))
    monkeypatch.setattr(trainer, f"get_{size}_size", lambda: 2)
    monkeypatch.setattr(type(trainer.args), "world_size", 2)
    with pytest.raises(ss.SettingsError, match=message):
        trainer.train()


@pytest.mark.parametrize("family", ["gpt2", "bloom", "llama"])
def test_each_label_of_an_optimizer_step_weighs_the_same_whether_or_not_the_model_counts_them(make, url, family):
    dataset = ss.Dataset(url, batch_size=2, with_ids=True, transform=causal_lm())
    trainer = make(dataset, make_model(family, "eager"), gradient_accumulation_steps=3, max_steps=1)
    assert trainer.train().training_loss == loss_alone(family)


@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 2}, {"label_smoothing_factor": 0.1}], ids=str)
@pytest.mark.parametrize("family", ["bloom", "llama"])
def test_a_step_with_no_label_has_no_loss_and_no_gradient(make, tmp_path, family, options):
    samples = [{"tokens": tokens, "loss_mask": torch.arange(len(tokens)) >= 2} for tokens in SAMPLES]
    source = ss.open(write_samples(tmp_path / "masked", samples)).truncate(2)
    dataset = ss.Dataset(source, batch_size=2, transform=causal_lm())
    trainer = make(dataset, make_model(family, "eager"), max_steps=2, logging_nan_inf_filter=False, **options)
    assert trainer.train().training_loss == trainer.evaluate(dataset)["eval_loss"] == 0
    torch.testing.assert_close(trainer.model.state_dict(), make_model(family, "eager").state_dict(), rtol=0, atol=0)


def test_a_validation_set_with_other_class_numbers_is_refused(make, class_folders):
    training = ss.Dataset(class_folders["train"], batch_size=2)
    given = {"eval_dataset": {"held": ss.Dataset(class_folders["lacking"], batch_size=2)}}
    trainer = make(training, Counting(), given=given)
    for call in (trainer.train, trainer.evaluate, lambda: trainer.predict(ss.Dataset(class_folders["lacking"]))):
        with pytest.raises(ss.SettingsError, match=r"Label 1 is 'emu' in the validation .* 'dog' .*--classes-from"):
            call()
    assert len(trainer.get_eval_dataloader(ss.Dataset(class_folders["alike"], batch_size=2))) == 1


@pytest.mark.filterwarnings("ignore:.*[Ss]kip")
def test_a_collators_batch_of_filler_is_not_learned(make, tmp_path):
    class Summing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.Parameter(torch.zeros(4))

        def forward(self, x):
            return {"loss": -self.weights[x].sum()}

    dataset = ss.Dataset(
        write_tokens(tmp_path / "four", [1] * 4),
        batch_size=1,
        sample_transform=lambda sample: None if sample["id"] == 2 else {"x": sample["id"]},
        collate=torch.utils.data.default_collate,
        on_error="skip",
    )
    options = {"optim": "sgd", "learning_rate": 1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    trainer = make(dataset, Summing(), num_train_epochs=1, **options)
    trainer.train()
    assert trainer.model.weights.tolist() == [1, 1, 0, 1]
