"""Small real models, with the loss of a sample alone and that of a batch.

Their weights are large, so that a token that is wrongly seen or learned shows in the loss.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import cross_entropy, logsigmoid

from tests import vision_language

BETA = 0.1


@dataclass(frozen=True)
class Objective:
    """Given a model, `alone` takes a stored sample and `batched` a batch. Both give a summed loss and a count."""

    model: Callable
    alone: Callable
    batched: Callable
    split: dict  # The layers that tensor parallelism splits, by columns or by rows.


def llama(seed=0):
    import transformers

    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=258, initializer_range=0.3, **sizes))


def t5():
    import transformers

    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=258, decoder_start_token_id=256, dropout_rate=0.0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


@functools.cache
def reference():
    return llama(seed=1).requires_grad_(False)


def ids_of(values):
    return torch.tensor(np.asarray(values, np.int64))


def surprise(model, tokens, learned, **images):
    """The summed loss of the learned tokens of one sequence."""
    tokens, learned = ids_of(tokens), torch.tensor(np.asarray(learned, bool))
    return cross_entropy(model(tokens[None], **images).logits[0, :-1], tokens[1:], reduction="none")[learned[1:]].sum()


def language_alone(model, sample):
    learned = sample.get("loss_mask", np.ones(len(sample["tokens"])))
    if "labels" in sample:
        learned = np.asarray(sample["labels"]) != -100
    return surprise(model, sample["tokens"], learned), int(np.count_nonzero(learned[1:]))


def language_batched(model, batch):
    count = int((batch["labels"][:, 1:] != -100).sum())
    return model(**batch).loss * count, count


def vision_alone(model, sample):
    loss = surprise(model, sample["tokens"], sample["loss_mask"], **sample["pixels"])
    return loss, int(np.count_nonzero(sample["loss_mask"][1:]))


def translation_alone(model, sample):
    target = ids_of(sample["de_tokens"])
    return model(ids_of(sample["en_tokens"])[None], labels=target[None]).loss * len(target), len(target)


def translation_batched(model, batch):
    logits = model(**batch).logits
    return cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="sum"), int((batch["labels"] != -100).sum())


def preference_alone(model, sample):
    sides = [(sample[f"{side}_tokens"], sample[f"{side}_loss_mask"]) for side in ("chosen", "rejected")]
    chosen, rejected = (surprise(reference(), *side) - surprise(model, *side) for side in sides)
    counts = all(np.any(mask) for _, mask in sides)
    return -logsigmoid(BETA * (chosen - rejected)) * counts, int(counts)


def preference_batched(model, batch):
    def answers(scorer):
        logits = scorer(batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1]
        losses = cross_entropy(logits.transpose(1, 2), batch["input_ids"][:, 1:], reduction="none")
        return (losses * batch["completion_mask"][:, 1:]).sum(1)

    chosen, rejected = (answers(reference()) - answers(model)).chunk(2)
    counted = torch.logical_or(*batch["completion_mask"].any(1).chunk(2))
    return -(logsigmoid(BETA * (chosen - rejected)) * counted).sum(), int(counted.sum())


def flat(tensors):
    """One vector of these tensors, of which some may be split over ranks."""
    return torch.cat([getattr(one, "full_tensor", one.detach)().detach().flatten() for one in tensors])


def gradient_of(model):
    return flat(one.grad if one.requires_grad else torch.zeros_like(one) for one in model.parameters())


LLAMA_SPLIT = {"model.layers.0.mlp.gate_proj": 0, "model.layers.0.mlp.up_proj": 0, "model.layers.0.mlp.down_proj": 1}
T5_SPLIT = {"encoder.block.0.layer.1.DenseReluDense.wi": 0, "encoder.block.0.layer.1.DenseReluDense.wo": 1}
LANGUAGE = Objective(llama, language_alone, language_batched, LLAMA_SPLIT)
PREFERENCE = Objective(llama, preference_alone, preference_batched, LLAMA_SPLIT)
VISION = {
    family: Objective(
        functools.partial(vision_language.model_of, family),
        vision_alone,
        language_batched,
        {name.replace("model.", f"model.{text_model}."): axis for name, axis in LLAMA_SPLIT.items()},
    )
    for family, text_model in {"smolvlm": "text_model", "llava": "language_model"}.items()
}
TRANSLATION = Objective(t5, translation_alone, translation_batched, T5_SPLIT)
