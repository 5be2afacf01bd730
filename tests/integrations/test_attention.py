"""Packed samples stay apart under each of transformers' attention back ends."""

import itertools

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
    sizes["num_hidden_layers"] += family == "rwkv"  # Its weights are scaled by their depth.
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
def test_a_model_with_default_settings_keeps_samples_apart(flash, packed, family, attention, varlen):
    (batch,) = packed(ss.transforms.causal_lm(varlen=varlen))
    with torch.no_grad():
        assert make_model(family, attention)(**batch).loss.item() == loss_alone(family)


def test_a_model_that_does_not_pass_the_bounds_on_gets_one_row(flash, packed):
    model = make_model("falcon", FLASH)
    (batch,) = packed(ss.transforms.causal_lm(model=model))
    assert model(**batch).loss.item() == loss_alone("falcon")


FAMILIES = [
    *((family, {}) for family in ("llama", "gpt2", "gpt_neox", "opt", "falcon", "bloom", "mpt", "mamba", "rwkv")),
    *((family, {"is_decoder": True}) for family in ("roberta", "megatron-bert", "openai-gpt")),
    ("falcon", {"alibi": True}),
    ("lfm2", {"layer_types": ["conv"], "num_key_value_heads": 2}),
]


@pytest.mark.parametrize(("family", "options"), FAMILIES, ids=str)
def test_packed_rows_are_refused_for_just_the_models_that_would_mix_their_samples(flash, packed, family, options):
    model = make_model(family, "eager", **options).eval()
    (batch,) = packed(ss.transforms.causal_lm())
    start, end = (batch["position_ids"][0] == 0).nonzero()[1:3, 0]
    with torch.no_grad():
        alone, in_row = model(batch["input_ids"][:1, start:end], use_cache=False).logits, model(**batch).logits
    transform = ss.transforms.causal_lm(model=torch.nn.Sequential(model))
    if torch.allclose(in_row[:1, start:end], alone, atol=1e-3):
        assert len(list(packed(transform))) == 1
    else:
        with pytest.raises(ss.SettingsError, match=f"{type(model).__name__} would let.*max_tokens"):
            packed(transform)
        assert next(iter(ss.Dataset(packed(None).source, batch_size=2, transform=transform)))


def test_a_release_of_transformers_that_lets_samples_mix_is_refused(flash, packed, monkeypatch):
    model = make_model("opt", "eager")
    monkeypatch.setattr("transformers.__version__", "5.17.0")
    with pytest.raises(ss.SettingsError, match=r"transformers 5\.17\.0.*Upgrade"):
        packed(ss.transforms.causal_lm(model=model))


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
