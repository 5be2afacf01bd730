"""Packed samples stay apart in a Hugging Face model with its default settings, in the example and in the Trainer."""

import json
import os
import runpy
import sys
from unittest import mock

import pytest
import torch

import streamshard as ss
from tests.datasets import write_samples
from tests.integrations.conftest import require
from tests.models import save_model
from tests.processes import ROOT

NO_DROPOUT = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}


@pytest.fixture(autouse=True)
def one_thread():
    require("transformers", "accelerate")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with mock.patch.dict(os.environ):
        yield
    torch.set_num_threads(threads)


@pytest.fixture
def fine_tune(tmp_path, monkeypatch, capsys):
    def run(model, folder, samples, *options):
        lines = (json.dumps({"question": f"What is {7**n}?", "answer": "It is so. " * n}) for n in range(samples))
        (tmp_path / "questions.jsonl").write_text("\n".join(lines))
        paths = [str(tmp_path / "questions.jsonl"), str(tmp_path / folder)]
        monkeypatch.setattr(sys, "argv", ["fine_tune.py", *paths, "--model", model, *options])
        runpy.run_path(str(ROOT / "examples" / "fine_tune.py"), run_name="__main__")
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


def loss_alone(name, samples, mask="loss_mask"):
    import transformers

    model, total, count = transformers.AutoModelForCausalLM.from_pretrained(name), 0, 0
    for sample in samples:
        tokens, learn = torch.tensor(sample["tokens"]).long(), torch.tensor(sample[mask])[1:]
        losses = torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
        total, count = total + losses[learn].sum().item(), count + int(learn.sum())
    return pytest.approx(total / count, rel=1e-5)


@pytest.mark.parametrize("batch", ["packed", "budget"])
def test_the_example_resumes_with_the_losses_of_an_unbroken_run(tmp_path, fine_tune, batch):
    model = save_model(tmp_path / "model")
    whole = fine_tune(model, "whole", 20, "--batch", batch, "--steps", "6")
    parts = [fine_tune(model, "parts", 20, "--batch", batch, "--steps", steps) for steps in ("2", "6")]
    assert [report["step"] for report in whole] == [1, 2, 3, 4, 5, 6]
    assert parts == [whole[:2], whole[2:]]


def test_the_examples_packed_loss_is_that_of_the_answers_alone(tmp_path, fine_tune):
    model = save_model(tmp_path / "model", **NO_DROPOUT)
    (report,) = fine_tune(model, "run", 6, "--steps", "1")
    assert report["loss"] == loss_alone(model, ss.open(tmp_path / "run" / "data"))


@pytest.mark.parametrize("varlen", [False, True])
def test_the_trainer_keeps_packed_samples_apart_even_if_asked_for_a_cache(tmp_path, varlen):
    import transformers

    from streamshard.integrations.transformers import Trainer

    name = save_model(tmp_path / "model", **NO_DROPOUT)
    samples = [{"tokens": torch.randint(256, (n,)).tolist(), "loss_mask": [True] * n} for n in (5, 9, 12, 3)]
    transform = ss.transforms.causal_lm(varlen=varlen)
    dataset = ss.Dataset(write_samples(tmp_path / "data", samples), batch_size=1, pack=32, transform=transform)
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(tmp_path / "run", max_steps=1, use_cpu=True, use_cache=True, **quiet)
    trainer = Trainer(transformers.AutoModelForCausalLM.from_pretrained(name), arguments, train_dataset=dataset)
    assert trainer.train().training_loss == loss_alone(name, samples)
