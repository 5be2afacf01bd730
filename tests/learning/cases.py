"""The table of cases: kinds of data, ways to batch them, and what a model should make of each sample alone.

To cover a new feature, add a `Job` or a way to batch. Every trainer then runs it on every layout of ranks.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

import streamshard as ss
from tests import raw_text, vision_language
from tests.learning import models
from tests.models import save_tokenizer

ROW = 64
BATCHINGS = {
    "padded": {"batch_size": 4},
    "bucketed": {"batch_size": 4, "bucket": True},
    "budgeted": {"max_tokens": 256},
    "packed": {"batch_size": 2, "pack": ROW},
    "one sample a batch": {"batch_size": 1},  # On two ranks this has filler.
}


@dataclass(frozen=True)
class Job:
    """`source` opens its data in a folder. `objective` is the model and the loss that it trains."""

    source: Callable
    transform: Callable
    objective: models.Objective
    packs: bool = True
    family: str | None = None  # Of a vision-language model. Its transform is made from the processor.


def both(folder):
    return ss.mix([folder / "text", folder / "chats"])


def cut_chats(folder):
    """Some of these end within their first question, and have nothing to learn."""
    return ss.open(folder / "chats").truncate(26)


def with_images(family):
    transform = functools.cache(lambda folder: ss.transforms.causal_lm(processor=folder / f"{family}-processor"))
    return Job(lambda folder: ss.open(folder / family), transform, models.VISION[family], family=family)


CAUSAL, SEQ2SEQ, DPO = ss.transforms.causal_lm(), ss.transforms.seq2seq("en", "de"), ss.transforms.preference()
JOBS = {
    "text": Job(lambda folder: ss.open(folder / "text"), CAUSAL, models.LANGUAGE),
    "chats": Job(lambda folder: ss.open(folder / "chats"), CAUSAL, models.LANGUAGE),
    "text and chats": Job(both, CAUSAL, models.LANGUAGE),
    "truncated chats": Job(cut_chats, CAUSAL, models.LANGUAGE),
    "stored labels": Job(lambda folder: ss.open(folder / "labelled"), CAUSAL, models.LANGUAGE),
    "pairs": Job(lambda folder: ss.open(folder / "pairs"), DPO, models.PREFERENCE, packs=False),
    "truncated pairs": Job(lambda folder: ss.open(folder / "pairs").truncate(26), DPO, models.PREFERENCE, packs=False),
    "translation": Job(lambda folder: ss.open(folder / "translations"), SEQ2SEQ, models.TRANSLATION, packs=False),
    **{family: with_images(family) for family in models.VISION},
}
CASES = [(job, batching) for job in JOBS for batching in BATCHINGS if JOBS[job].packs or batching != "packed"]
# Images take longer. Once a batch is made, one that was bucketed is like a padded one.
CASES = [(job, batching) for job, batching in CASES if not (JOBS[job].family and batching == "bucketed")]


def write_data(folder):
    """Seven samples of each kind, so that two ranks cannot share them evenly."""
    save_tokenizer(tokenizer := folder / "tokenizer")
    raw_text.add_chat_template(tokenizer)
    turn, numbers = raw_text.turn, range(7)
    questions = [turn("user", "Why" + "?" * 2 * n) for n in numbers]
    answers = [turn("assistant", "So" + "!" * (n % 4)) for n in numbers]
    follow_up = turn("user", "?") + turn("assistant", "Yes")
    texts = [{"text": f"{n} is a number. " * (1 + n * n % 6)} for n in numbers]
    chats = [{"messages": questions[n] + answers[n] + follow_up * (n < 3)} for n in numbers]
    pairs = [
        {"chosen": questions[n] + answers[n], "rejected": questions[n] + turn("assistant", "No" * (n + 1))}
        for n in numbers
    ]
    translations = [{"en": "very " * n + "good", "de": "sehr " * (n % 3) + "gut"} for n in numbers]
    options = {"tokenizer": tokenizer, "workers": 0}
    ss.convert(texts, folder / "text", eos=True, **options)
    ss.convert(chats, folder / "chats", chat="messages", **options)
    ss.convert(pairs, folder / "pairs", chat=["chosen", "rejected"], **options)
    ss.convert(translations, folder / "translations", text=["en", "de"], eos=True, **options)
    for family in models.VISION:
        processor = vision_language.save_processor(folder / f"{family}-processor", family)
        ss.convert(vision_language.chats(), folder / family, chat="messages", processor=processor, workers=0)
    with ss.Writer(folder / "labelled") as writer:
        for n in numbers:
            tokens = list(range(n, 20 + 6 * n))
            writer.write({"tokens": tokens, "labels": [-100] * (n + 2) + tokens[n + 2 :]})


def dataset_of(folder, case, **place):
    """The case as a user would set it up, with no other argument."""
    job, batching = case
    transform = JOBS[job].transform(folder) if JOBS[job].family else JOBS[job].transform
    return ss.Dataset(JOBS[job].source(folder), transform=transform, **BATCHINGS[batching], **place)


def expected(folder, case, world_size):
    """The summed loss, its gradient and the count of what is learned, from the samples one by one."""
    job, batching = case
    source, objective = JOBS[job].source(folder), JOBS[job].objective
    # A mix supplies the mask that text lacks, so its samples are taken from where they were stored.
    samples = [*ss.open(folder / "text"), *ss.open(folder / "chats")] if JOBS[job].source is both else list(source)
    if batching == "packed" and job.startswith("text"):
        samples = [sample for sample in samples if "loss_mask" in sample] + text_pieces(folder, job, world_size)
    if family := JOBS[job].family:
        samples = [sample | {"pixels": pixels_of(folder, family, sample["data"])} for sample in samples]
    model = objective.model()
    losses, counts = zip(*(objective.alone(model, sample) for sample in samples), strict=True)
    total = torch.stack(losses).sum()
    total.backward()
    return total.item(), models.gradient_of(model), sum(counts)


def pixels_of(folder, family, files):
    images = vision_language.processor_in(folder / f"{family}-processor").image_processor
    return images([vision_language.opened(files)], return_tensors="pt") if files else {}


def text_pieces(folder, job, world_size):
    """The pieces into which packing cuts the documents. Together they hold each token of the text once."""
    source, pieces = JOBS[job].source(folder), []
    for rank in range(world_size):
        for batch in ss.Dataset(source, rank=rank, world_size=world_size, with_ids=True, **BATCHINGS["packed"]):
            is_text = (batch["_id"] >= 0) & (batch.get("_source", batch["_id"] * 0) == 0)
            for row, place in is_text.nonzero().tolist():
                pieces.append({"tokens": batch["tokens"][row, batch["segment_ids"][row] == place + 1].numpy()})
    stored = [token for sample in ss.open(folder / "text") for token in sample["tokens"].tolist()]
    assert sorted(token for piece in pieces for token in piece["tokens"].tolist()) == sorted(stored)
    return pieces
