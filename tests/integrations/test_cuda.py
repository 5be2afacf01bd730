"""The frameworks on a real GPU, and packed rows under real attention kernels."""

import pytest
import torch

import streamshard as ss
from tests.datasets import ids_of, long_tailed, write_samples, write_tokens
from tests.integrations import test_attention
from tests.integrations.conftest import require
from tests.integrations.test_attention import FLASH, flash, loss_alone, make_model, packed, three_keys  # noqa: F401

pytestmark = pytest.mark.gpu
QUIET = {"report_to": [], "disable_tqdm": True}


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None, **_):
    """FlashAttention's own kernel, as torch ships it."""
    bounds = cu_seqlens_q, cu_seqlens_k, int(max_seqlen_q), int(max_seqlen_k)
    attend = torch.ops.aten._flash_attention_forward
    return attend(q.half(), k.half(), v.half(), *bounds, 0.0, True, False, scale=softmax_scale)[0].to(q.dtype)


@pytest.fixture(autouse=True)
def no_device_chosen(monkeypatch):
    """Accelerate keeps one device for the whole process, and the other tests want the CPU."""
    require("accelerate")
    from accelerate.state import AcceleratorState

    monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def kernels(monkeypatch, request):
    monkeypatch.setattr(test_attention, "flash_attn_varlen_func", flash_attn_varlen_func)
    request.getfixturevalue("flash")


@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.parametrize("attention", ["sdpa", FLASH])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_packed_samples_stay_apart(kernels, packed, family, attention, varlen):  # noqa: F811
    (batch,) = ss.Loader(packed(ss.transforms.causal_lm(varlen=varlen, keep_apart=True)), device="cuda")
    model, plain = make_model(family, attention).cuda(), make_model(family, "eager").cuda()
    samples = batch["input_ids"].flatten().split(batch["cu_seq_lens_q"].diff().tolist())
    alone = torch.cat([plain(tokens[None]).logits[0] for tokens in samples])
    assert (model(**batch).logits.flatten(0, 1) - alone).norm() < 0.01 * alone.norm()
    assert (plain(batch["input_ids"]).logits.flatten(0, 1) - alone).norm() > 0.1 * alone.norm()


@pytest.mark.parametrize("attention", ["sdpa", FLASH])
def test_the_trainer_keeps_packed_samples_apart(tmp_path, kernels, packed, attention):  # noqa: F811
    import transformers

    from streamshard.integrations.transformers import Trainer

    arguments = transformers.TrainingArguments(tmp_path / "run", max_steps=1, save_strategy="no", **QUIET)
    data = {"train_dataset": packed(three_keys), "eval_dataset": packed(three_keys)}
    trainer = Trainer(make_model("gpt2", attention), arguments, **data)
    assert trainer.model.device.type == "cuda"
    alone = pytest.approx(loss_alone("gpt2").expected, rel=2e-3)  # The kernel works in half precision.
    assert trainer.evaluate()["eval_loss"] == alone
    assert trainer.train().training_loss == alone


def test_the_trainer_resumes_with_the_same_losses(tmp_path):
    require("transformers", "accelerate")
    import transformers

    from streamshard.integrations.transformers import Trainer

    random = torch.Generator().manual_seed(0)
    samples = [{"tokens": torch.randint(100, (n,), generator=random)} for n in long_tailed(20, longest=50)]
    url = write_samples(tmp_path / "data", samples)

    def losses(resume=None):
        options = {"max_steps": 12, "save_steps": 5, "logging_steps": 1, "dataloader_num_workers": 2, **QUIET}
        dataset = ss.Dataset(url, batch_size=2, pack=32, transform=ss.transforms.causal_lm())
        arguments = transformers.TrainingArguments(tmp_path / "run", **options)
        trainer = Trainer(make_model("llama", "sdpa"), arguments, train_dataset=dataset)
        trainer.train(resume)
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    whole = losses()
    assert len(set(whole)) == 12
    assert losses(str(tmp_path / "run" / "checkpoint-5")) == pytest.approx(whole, rel=1e-5)


@pytest.fixture
def loader(tmp_path):
    url = write_tokens(tmp_path / "data", long_tailed(40))
    return lambda **options: ss.Loader(ss.Dataset(url, batch_size=4, transform=dict), **options)


@pytest.mark.parametrize("options", [{}, {"pin_memory": True, "num_workers": 2}, {"device": "cuda"}], ids=str)
def test_lightning_resumes(tmp_path, loader, options):
    require("lightning")
    from lightning.pytorch import LightningModule, Trainer

    from streamshard.integrations.lightning import DataModule

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

        def training_step(self, batch):
            assert batch["tokens"].is_cuda
            self.seen += batch["id"].tolist()
            return self.weight.square()

        def on_train_batch_end(self, *_):
            if self.global_step == 3:
                self.trainer.save_checkpoint(tmp_path / "saved")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def seen(resume=None):
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
        trainer, model = Trainer(accelerator="cuda", devices=1, max_epochs=2, **quiet), Model()
        trainer.fit(model, datamodule=DataModule(train=lambda: loader(**options)), ckpt_path=resume)
        return model.seen

    usual = loader()
    assert seen() == (whole := ids_of([*usual, *usual], "id"))
    assert seen(tmp_path / "saved") == whole[3 * 4 :]


def with_fabric(loader):
    require("lightning")
    from lightning import Fabric

    from streamshard.integrations.fabric import setup

    return setup(Fabric(accelerator="cuda", devices=1), loader)


def with_accelerate(loader):
    from accelerate import Accelerator

    from streamshard.integrations.accelerate import prepare

    return prepare(Accelerator(), loader)


@pytest.mark.parametrize("prepare", [with_fabric, with_accelerate])
def test_a_prepared_loader_gives_its_batches_on_the_gpu(loader, prepare):
    batches = [batch["id"] for batch in prepare(loader(num_workers=2))]
    assert {ids.device.type for ids in batches} == {"cuda"}
    assert torch.cat(batches).tolist() == ids_of(loader(), "id")
