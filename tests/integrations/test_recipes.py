"""Each framework runs a recipe once, resumes it exactly, and goes on in an edited or longer one."""

from types import SimpleNamespace

import pytest
import torch

import streamshard as ss
from tests.datasets import write_tokens
from tests.full import slow
from tests.integrations.conftest import require
from tests.integrations.test_trainer import Counting, make  # noqa: F401

pytestmark = [slow, pytest.mark.filterwarnings("ignore")]
STEPS, MIDWAY = 7, 4


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A recipe's Dataset, its batches, and for each resume: its step, its Dataset's edit and the batches to come."""
    folder = tmp_path_factory.mktemp("sources")
    urls = {name: write_tokens(folder / name, [3] * 100, first_id=100 * n) for n, name in enumerate("abc")}
    first = [ss.Phase(steps=3, weights={"a": 3, "b": 1}), ss.Phase(steps=STEPS - 3, weights={"b": 1}, batch_size=2)]
    edits = {"same": first, "longer": [*first, ss.Phase(steps=4)], "edited": [ss.Phase(steps=9)]}

    def dataset(edit="same", **options):
        return ss.Dataset(ss.Recipe(urls, edits[edit]), **{"batch_size": 4} | options)

    whole, resumes = ids(ss.Loader(dataset())), []
    for step, edit in [(MIDWAY, "same"), (MIDWAY, "edited"), (STEPS, "same"), (STEPS, "longer")]:
        loader = ss.Loader(dataset(edit))
        loader.load_state_dict(dataset().state_dict(step=step))
        resumes.append((step, edit, ids(loader)))
        samples = [sample for batch in whole[:step] + resumes[-1][2] for sample in batch]
        assert len(samples) == len(set(samples))
    assert [len(rest) for *_, rest in resumes] == [3, 5, 0, 4]
    return SimpleNamespace(urls=urls, dataset=dataset, whole=whole, resumes=resumes)


@pytest.fixture
def fit(tmp_path, lightning_trainer):
    from lightning.pytorch import LightningModule

    from streamshard.integrations.lightning import DataModule

    class Model(LightningModule):
        def __init__(self, estimate):
            super().__init__()
            self.weight, self.estimate = torch.nn.Parameter(torch.zeros(())), estimate
            self.seen, self.validated = [], []

        def training_step(self, batch):
            self.seen.append(batch["id"].tolist())
            return self.weight.square()

        def on_train_epoch_start(self):
            assert self.current_epoch < 5

        def val_dataloader(self):
            return [torch.zeros(1)]

        def validation_step(self, batch):
            self.validated.append(len(self.seen))

        def configure_optimizers(self):
            assert not self.estimate or self.trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(dataset, bare, resume=None, estimate=False, **limit):
        model = Model(estimate)
        trainer = lightning_trainer(saving=not resume, num_sanity_val_steps=0, **limit)
        if bare:
            trainer.fit(model, ss.Loader(dataset), ckpt_path=resume and tmp_path / resume)
        else:
            data = DataModule(lambda: ss.Loader(dataset), model.val_dataloader)
            trainer.fit(model, datamodule=data, ckpt_path=resume and tmp_path / resume)
        return model

    return fit


@pytest.mark.parametrize("bare", [True, False])
@pytest.mark.parametrize(
    "limit",
    [
        {"max_epochs": -1},
        {"max_epochs": 1},
        {"max_steps": 100, "estimate": True},
        {"max_epochs": -1, "limit_train_batches": 3},
    ],
    ids=str,
)
def test_lightning(run, fit, bare, limit):
    model = fit(run.dataset(), bare, **limit)
    assert model.seen == run.whole
    assert model.validated == ([3, 6] if "limit_train_batches" in limit else [STEPS])
    for step, edit, rest in run.resumes:
        for kind in ["batch", "epoch", "end"] if step == STEPS else ["batch"]:
            assert fit(run.dataset(edit), bare, f"{kind}-{step}", **limit).seen == rest, (kind, step, edit)


@pytest.mark.parametrize("bare", [True, False])
def test_lightning_goes_on_after_max_steps_and_counts_the_steps_of_another_world_size(run, fit, bare):
    assert fit(run.dataset(), bare, max_steps=MIDWAY).seen == run.whole[:MIDWAY]
    model = fit(run.dataset(), bare, f"end-{MIDWAY}", max_epochs=1)
    assert (model.seen, model.validated) == (run.whole[MIDWAY:], [STEPS - MIDWAY])
    fit(run.dataset(virtual_ranks=2), bare, max_steps=2 * MIDWAY)
    halves = {"virtual_ranks": 2, "rank": 0, "world_size": 2}
    model = fit(run.dataset(**halves), bare, f"batch-{2 * MIDWAY}", max_epochs=1)
    assert model.seen == ids(run.dataset(**halves))[MIDWAY:]


def ten_steps(run, **options):
    return ss.Dataset(ss.Recipe(run.urls, [ss.Phase(steps=10)]), batch_size=2, **options)


@pytest.mark.parametrize("limit", [{"max_steps": 10}, {}], ids=str)
def test_phases_count_optimizer_steps_or_accumulation_is_refused(run, make, fit, limit):  # noqa: F811
    def hugging_face(dataset):
        return make(dataset, Counting(), gradient_accumulation_steps=4, **limit).train().global_step

    def lightning(dataset, bare):
        return fit(dataset, bare, accumulate_grad_batches=4, max_epochs=-1, **limit).global_step

    for train in (hugging_face, lambda dataset: lightning(dataset, True), lambda dataset: lightning(dataset, False)):
        with pytest.raises(ss.SettingsError, match=r"end after 3 optimizer steps.*virtual_ranks=4.*max_steps=3"):
            train(ten_steps(run))
        assert train(ten_steps(run, virtual_ranks=4)) == 10


def test_phases_of_tokens_go_with_any_accumulation(run, make):  # noqa: F811
    dataset = ss.Dataset(ss.Recipe(run.urls, [ss.Phase(tokens=48)]), batch_size=2)
    assert make(dataset, Counting(), gradient_accumulation_steps=4).train().global_step == 2


@pytest.mark.parametrize(
    ("limit", "message"), [({"max_steps": 11}, "ends after 10 optimizer steps"), ({"num_train_epochs": 2}, "runs once")]
)
def test_the_trainer_refuses_a_length_that_the_recipe_does_not_reach(run, make, limit, message):  # noqa: F811
    with pytest.raises(ss.SettingsError, match=message):
        make(ten_steps(run), Counting(), **limit).train()


@pytest.mark.parametrize(("group", "limit"), [(1, {}), (1, {"max_steps": STEPS}), (2, {"max_steps": 4})], ids=str)
def test_the_hugging_face_trainer(run, make, tmp_path, limit, group):  # noqa: F811
    options = {"gradient_accumulation_steps": group}
    trainer = make(run.dataset(), Counting(), save_strategy="steps", save_steps=MIDWAY // group, **options | limit)
    assert trainer.train().global_step == trainer.state.max_steps == -(-STEPS // group)
    assert trainer.model.seen == run.whole
    assert trainer.lr_scheduler.get_last_lr()[0] == 0
    for step, edit, rest in run.resumes:
        trainer, saved = make(run.dataset(edit), Counting(), **options), -(-step // group)
        steps = trainer.train(str(tmp_path / "run" / f"checkpoint-{saved}")).global_step
        assert (trainer.model.seen, steps) == (rest, saved + -(-len(rest) // group)), (step, edit)


def test_the_trainer_starts_a_new_run_from_a_cursor_and_regroups_at_a_resume(run, make, tmp_path):  # noqa: F811
    dataset = run.dataset()
    dataset.seek(1)
    trainer = make(dataset, Counting(), save_strategy="steps", save_steps=1)
    assert (trainer.train().global_step, trainer.model.seen) == (STEPS - 1, run.whole[1:])
    trainer = make(run.dataset(), Counting(), gradient_accumulation_steps=3)
    assert trainer.train(str(tmp_path / "run" / "checkpoint-1")).global_step == 3
    assert trainer.model.seen == run.whole[2:]


def with_fabric(loader):
    require("lightning")
    from lightning import Fabric

    from streamshard.integrations.fabric import setup

    fabric = Fabric(accelerator="cpu")
    state = {"data": setup(fabric, loader)}
    return state["data"], lambda path: fabric.save(path, state), lambda path: fabric.load(path, state)


def with_fabrics_own_wrapper(loader):
    require("lightning")
    from lightning import Fabric

    return Fabric(accelerator="cpu").setup_dataloaders(loader), *with_fabric(loader)[1:]


def with_accelerate(loader, own=False):
    require("accelerate")
    from accelerate import Accelerator

    from streamshard.integrations.accelerate import prepare

    accelerator = Accelerator(cpu=True)
    prepared = accelerator.prepare(loader) if own else prepare(accelerator, loader)
    return prepared, accelerator.save_state, accelerator.load_state


def with_accelerates_own_prepare(loader):
    return with_accelerate(loader, own=True)


def with_dcp(loader):
    import torch.distributed.checkpoint as dcp

    state = {"data": loader}
    return loader, lambda path: dcp.save(state, checkpoint_id=path), lambda path: dcp.load(state, checkpoint_id=path)


@pytest.mark.parametrize(
    "wrap", [with_fabric, with_fabrics_own_wrapper, with_accelerate, with_accelerates_own_prepare, with_dcp]
)
def test_a_loop_of_ones_own(run, tmp_path, wrap):
    (loader, save, _), seen = wrap(ss.Loader(run.dataset())), []
    for _ in range(2):
        for batch in loader:
            seen += ids([batch])
            save(str(tmp_path / str(len(seen))))
    assert seen == run.whole
    for step, edit, rest in run.resumes:
        loader, _, load = wrap(ss.Loader(run.dataset(edit)))
        load(str(tmp_path / str(step)))
        assert ids(loader) + ids(loader) == rest, (step, edit)


def stop_workers(iterator):
    """Left to the garbage collector, each worker takes five seconds to stop."""
    getattr(iterator, "_shutdown_workers", lambda: None)()


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 3, "persistent_workers": True}], ids=str)
def test_torchdata(run, options, request):
    require("torchdata")
    from torchdata.stateful_dataloader import StatefulDataLoader

    def resumed(state, edit="same"):
        loader = StatefulDataLoader(run.dataset(edit), batch_size=None, **options)
        loader.load_state_dict(state)
        request.addfinalizer(lambda: stop_workers(loader._iterator))
        return loader

    def two_epochs(loader):
        return [batch for epoch in range(2) for batch in loader.dataset.set_epoch(epoch) or ids(loader)]

    loader = resumed({})
    seen, states = zip(*((batch["id"].tolist(), loader.state_dict()) for batch in loader), strict=True)
    assert list(seen) == run.whole
    assert two_epochs(resumed(loader.state_dict())) == []
    assert two_epochs(resumed(states[STEPS - 2])) == run.whole[-1:]
    for step, edit, rest in run.resumes:
        if edit == "same" or not options:
            assert two_epochs(resumed(states[step - 1], edit)) == rest, (step, edit)
            continue
        with pytest.raises(ss.CursorMismatchError, match=r"or recipe.*streamshard\.Loader") as error:
            list(resumed(states[step - 1], edit))
        for entry in error.traceback:
            stop_workers(entry.locals.get("self"))
    if not options:
        assert two_epochs(resumed(loader.state_dict(), "longer")) == run.resumes[-1][2]
