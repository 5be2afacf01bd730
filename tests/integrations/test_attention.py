"""Packed samples stay apart under each of transformers' attention back ends."""

import itertools
import pickle

import pytest
import torch

import streamshard as ss
from tests.datasets import write_samples
from tests.integrations.conftest import require

LENGTHS = (5, 9, 12, 20, 3, 7)
SAMPLES = [torch.randint(100, (n,), generator=torch.Generator().manual_seed(n)) for n in LENGTHS]
FLASH = "flash_attention_2"


def flash_attn_func(q, k, v, softmax_scale=None, causal=False):
    heads_first = (each.transpose(1, 2) for each in (q, k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*heads_first, is_causal=causal, scale=softmax_scale).transpose(1, 2)


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
    assert cu_seqlens_q.dtype == torch.int32
    assert cu_seqlens_q.equal(cu_seqlens_k)
    assert max_seqlen_q == max_seqlen_k == cu_seqlens_q.diff().max()
    spans = itertools.pairwise(cu_seqlens_q.tolist())
    return torch.cat([flash_attn_func(q[None, a:b], k[None, a:b], v[None, a:b], **options)[0] for a, b in spans])


@pytest.fixture
def flash(monkeypatch):
    """transformers' module for FlashAttention, with the kernels stood in for by plain torch."""
    require("transformers", "accelerate")
    import transformers
    from transformers import modeling_flash_attention_utils as module

    kernels = flash_attn_func, flash_attn_varlen_func, None, module._pad_input, module._unpad_input
    monkeypatch.setattr(module, "_lazy_imports", lambda *_, **__: kernels)
    monkeypatch.setattr(module, "_loaded_implementation", None)
    monkeypatch.setattr("transformers.modeling_utils.is_kernels_available", lambda: False)
    monkeypatch.setattr("transformers.integrations.flash_attention.get_target_dtype", lambda *_: None)
    monkeypatch.setattr(transformers.PreTrainedModel, "_flash_attn_can_dispatch", lambda *_, **__: True)
    with torch.compiler.set_stance("force_eager"):  # Flex attention would be compiled.
        yield module


@pytest.fixture
def packed(tmp_path):
    url = write_samples(tmp_path / "data", [{"tokens": tokens} for tokens in SAMPLES])
    return lambda transform: ss.Dataset(url, pack=32, pack_whole=True, batch_size=2, transform=transform)


def make_model(family, attention, **options):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    options |= dict.fromkeys(["attn_pdrop", "resid_pdrop", "embd_pdrop"], 0.0) if family == "gpt2" else {}
    config = transformers.AutoConfig.for_model(family, vocab_size=100, initializer_range=0.5, **sizes, **options)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def loss_alone(family, samples=SAMPLES):
    model = make_model(family, "eager")
    total = sum(model(tokens[None], labels=tokens[None]).loss.item() * (len(tokens) - 1) for tokens in samples)
    return pytest.approx(total / sum(len(tokens) - 1 for tokens in samples), rel=1e-5)


BACK_ENDS = [*itertools.product(["gpt2", "llama"], ["eager", "sdpa", FLASH]), ("llama", "flex_attention")]


@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.parametrize(("family", "attention"), BACK_ENDS)
def test_keep_apart_is_all_that_a_model_with_default_settings_needs(flash, packed, family, attention, varlen):
    (batch,) = packed(ss.transforms.causal_lm(varlen=varlen, keep_apart=True))
    with torch.no_grad():
        assert make_model(family, attention)(**batch).loss.item() == loss_alone(family)


def test_varlen_serves_a_model_that_does_not_pass_the_bounds_on(flash, packed):
    (batch,) = packed(ss.transforms.causal_lm(varlen=True, keep_apart=True))
    assert make_model("falcon", FLASH)(**batch).loss.item() == loss_alone("falcon")


def test_plain_causal_lm_gives_bounds_once_a_model_has_loaded_flash_attention(flash, packed):
    transform = ss.transforms.causal_lm()
    assert list(next(iter(packed(transform)))) == ["input_ids", "position_ids", "labels"]
    model = make_model("llama", FLASH, use_cache=False)
    (batch,) = packed(transform)
    assert model(**{name: value.to("cpu") for name, value in batch.items()}).loss.item() == loss_alone("llama")
    sent = pickle.dumps(transform)
    flash._loaded_implementation = None  # As in a spawned worker.
    assert next(iter(packed(pickle.loads(sent)))).keys() == batch.keys()


def three_keys(batch):
    made = ss.transforms.causal_lm()(batch)
    return {name: made[name] for name in ("input_ids", "position_ids", "labels")}


@pytest.mark.parametrize(("family", "attention"), [*BACK_ENDS, ("falcon", FLASH)])
def test_the_trainer_keeps_samples_apart_whatever_made_the_rows(tmp_path, flash, packed, family, attention):
    import transformers

    from streamshard.integrations.transformers import Trainer

    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(tmp_path / "run", max_steps=1, use_cpu=True, use_cache=True, **quiet)
    data = {"train_dataset": packed(three_keys), "eval_dataset": packed(three_keys)}
    trainer, alone = Trainer(make_model(family, attention), arguments, **data), loss_alone(family)
    assert trainer.evaluate()["eval_loss"] == alone
    if attention != "flex_attention":  # It has no backward pass on the CPU.
        assert trainer.train().training_loss == alone
