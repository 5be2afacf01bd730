"""Jobs on text, from raw files to a run that resumes with the losses and weights of an unbroken one."""

import pytest
import torch

import streamshard as ss
from tests import raw_text
from tests.full import slow
from tests.integrations.test_trl import ARGUMENTS, one_thread  # noqa: F401
from tests.models import END, save_model

pytestmark = slow
SIX_STEPS = ARGUMENTS | {"max_steps": 6, "save_steps": 2, "learning_rate": 1e-2}


@pytest.fixture
def model(tmp_path):
    name = save_model(tmp_path / "model")
    raw_text.add_chat_template(tmp_path / "model")
    return name


def check_resume(trainer_in, folder):
    """The run passes the end of an epoch, and is resumed before it."""
    whole, resumed = trainer_in(str(folder / "whole")), trainer_in(str(folder / "resumed"))
    whole.train()
    resumed.train(resume_from_checkpoint=str(folder / "whole" / "checkpoint-2"))
    losses = [[entry["loss"] for entry in run.state.log_history if "loss" in entry] for run in (whole, resumed)]
    assert losses[0] == losses[1] and len(set(losses[0])) == 6
    assert 2 < len(whole.train_dataset) < 6
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    return whole


def test_chat_fine_tuning_with_packing(tmp_path, model):
    import trl

    from streamshard.integrations.trl import SFTTrainer

    url = str(tmp_path / "data")
    ss.convert(raw_text.write_chats(tmp_path), url, chat="messages", tokenizer=model, workers=0)

    def trainer_in(folder):
        transform = ss.transforms.causal_lm(mask="loss_mask")
        dataset = ss.Dataset(url, batch_size=2, pack=100, pack_whole=True, transform=transform)
        return SFTTrainer(model, trl.SFTConfig(folder, **SIX_STEPS), train_dataset=dataset)

    trainer = check_resume(trainer_in, tmp_path)
    labels = torch.cat([batch["labels"].flatten() for batch in trainer_in(str(tmp_path / "new")).train_dataset])
    learned = trainer.processing_class.decode(labels[labels != -100]).split(END)[:-1]
    assert sorted(learned) == sorted(f"{n + n}" + "!" * (n % 7) for n in range(24))


def test_dpo(tmp_path, model):
    import trl

    from streamshard.integrations.trl import DPOTrainer

    url, raw = str(tmp_path / "data"), raw_text.write_preferences(tmp_path)
    ss.convert(raw, url, prompt="prompt", chat=["chosen", "rejected"], tokenizer=model, workers=0)

    def trainer_in(folder):
        dataset = ss.Dataset(url, max_tokens=200, transform=ss.transforms.preference())
        return DPOTrainer(model, args=trl.DPOConfig(folder, **SIX_STEPS), train_dataset=dataset)

    trainer = check_resume(trainer_in, tmp_path)
    metrics = trainer.evaluate(ss.Dataset(url, shuffle=False, world_size=1))
    assert metrics["eval_rewards/accuracies"] == 1 and metrics["eval_loss"] < 0.6  # It starts at log(2).


def test_translation_with_a_budget_for_each_language(tmp_path):
    import transformers

    from streamshard.integrations.transformers import Trainer

    url, name = str(tmp_path / "data"), raw_text.save_translator(tmp_path / "model")
    ss.convert(raw_text.write_translations(tmp_path), url, text=["en", "de"], tokenizer=name, eos=True, workers=0)

    def trainer_in(folder):
        budgets = {"en_tokens": 200, "de_tokens": 150}
        dataset = ss.Dataset(url, max_tokens=budgets, transform=ss.transforms.seq2seq("en", "de"))
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
        return Trainer(model, transformers.TrainingArguments(folder, **SIX_STEPS), train_dataset=dataset)

    untrained, samples = trainer_in(str(tmp_path / "new")), ss.Dataset(url, shuffle=False, world_size=1)
    batches = list(untrained.train_dataset)
    assert all(batch["input_ids"].numel() <= 200 and batch["labels"].numel() <= 150 for batch in batches)
    assert sum(len(batch["labels"]) for batch in batches) == 24
    assert check_resume(trainer_in, tmp_path).evaluate(samples)["eval_loss"] < untrained.evaluate(samples)["eval_loss"]
