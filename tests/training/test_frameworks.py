"""One file of the core knows the insides of other libraries, and what it knows is still true."""

import collections
import importlib.util
import re
import types
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import streamshard as ss
from streamshard import frameworks
from streamshard.training.devices import pinned
from tests.integrations.conftest import require

PACKAGE = Path(ss.__file__).parent
CORE = {
    path.relative_to(PACKAGE).as_posix(): path.read_text()
    for path in PACKAGE.rglob("*.py")
    if path.parent.name not in ("integrations", "_proto")
}
HOME = "frameworks.py"


def files_with(pattern):
    return [name for name, text in CORE.items() if re.search(pattern, text)]


def test_one_file_of_the_core_names_frameworks_and_two_their_models():
    assert sorted(files_with(r"(?i)\btransformers\b")) == [HOME, "inputs/processor.py", "transforms/isolation.py"]
    assert files_with(r"(?i)\b(lightning|fabric|accelerate|torchdata|StatefulDataLoader)\b") == [HOME]


def test_one_file_of_the_core_reads_the_call_stack():
    assert files_with(r"_getframe|currentframe|inspect\.stack|(extract|walk)_stack|\.f_back") == [HOME]


def test_one_file_of_the_core_uses_private_names_of_other_libraries():
    defined = re.findall(r"(?:def |class |self\.|^ *)(_\w+)", "\n".join(CORE.values()), re.MULTILINE)
    allowed = {
        *defined,
        "_proto",
        "_exit",
        "_fields",
        "_make",
        "_replace",
        "_asdict",
    }  # os and namedtuple document these.
    # An attribute, a part of a module's path, an imported name, a name given to getattr and its kin, or a keyword.
    used = re.compile(r'(?:(?<=[\w)\]])\.|import (?:\w+, )*|attr\([\w.]+, "|[(,] ?(?=\w+=))(_[a-zA-Z]\w*)')
    foreign = {name: found for name, text in CORE.items() if (found := set(used.findall(text)) - allowed)}
    assert foreign.keys() == {HOME}, foreign


def test_the_iterator_of_a_dataloader_has_the_private_names_that_are_used():
    iterator = iter(DataLoader(range(2), batch_size=None, num_workers=1, persistent_workers=True))
    assert list(iterator) == [0, 1]
    assert frameworks.workers_are_alive(iterator)
    frameworks.stop_workers(iterator)
    assert not frameworks.workers_are_alive(iterator)


def source_of(module):
    """Importing a framework takes seconds, so its file is read."""
    package, *inner = module.split(".")
    require(package)
    return Path(importlib.util.find_spec(package).origin).parent.joinpath(*inner).with_suffix(".py").read_text()


FIT_LOOP = "def on_advance_start|_set_sampler_epoch(|_combined_loader_states_to_load|restarted_on_epoch_end"
FIT_LOOP += "|def setup_data|except StopIteration"
NAMES = {
    **dict.fromkeys(frameworks._FABRIC, "_set_sampler_epoch(|__dict__.update(dataloader.__dict__)"),
    **dict.fromkeys(frameworks._FABRIC_ITSELF, "def _requires_distributed_sampler|dataloader.sampler"),
    **dict.fromkeys(frameworks._TORCHDATA, "try_to_deserialize("),
    **dict.fromkeys(frameworks._ACCELERATE, "class DataLoaderShard|class IterableDatasetShard"),
    **dict.fromkeys(frameworks._LIGHTNING, FIT_LOOP),
    **dict.fromkeys(frameworks._LIGHTNING_EVALUATION, "class _EvaluationLoop"),
    "lightning.pytorch.loops.loop": "def is_resuming|def restarting",
    "lightning.pytorch.loops.training_epoch_loop": "restarted_on_train_batch_end|def reset_restart_stage",
    "lightning.pytorch.utilities.combined_loader": "self._mode|def flattened",
    **dict.fromkeys(frameworks._ACCELERATOR, 'getattr(data_loader, "_is_accelerate_prepared"'),
    "accelerate.checkpointing": "use_stateful_dataloader",
}


@pytest.mark.parametrize("module", NAMES)
def test_a_framework_has_the_modules_and_names_that_are_looked_for(module):
    source = source_of(module)
    assert [name for name in NAMES[module].split("|") if name not in source] == []


class Pinnable:
    def pin_memory(self):
        return "pinned"


def test_pinning_reaches_into_a_batch_and_keeps_its_form():
    pair = collections.namedtuple("Pair", "first second")

    def batch(leaf):
        inner = [pair(leaf, "text"), (leaf, None), types.MappingProxyType({"leaf": leaf})]
        return collections.defaultdict(list, leaf=leaf, inner=inner, raw=b"bytes")

    given = batch(Pinnable())
    assert repr(pinned(given)) == repr(batch("pinned"))
    assert isinstance(given["leaf"], Pinnable)
