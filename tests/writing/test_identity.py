"""Whether a restart takes a transform for the one that did the finished work."""

import copy
import os
import subprocess
import sys

import torch

from streamshard.writing.identity import digest

_TRANSFORMS = """
import contextlib, functools, logging, re
import helpers
from streamshard.writing.identity import digest

log, pattern, words = logging.getLogger("mine"), re.compile("a+VERSION"), {"a", "b", "cVERSION"}

class Constant:
    amount = VERSION
    def __call__(self, sample): return self.amount

class Static:
    @staticmethod
    def amount(): return VERSION
    def __call__(self, sample): return self.amount()

class Holder:
    def __init__(self, held): self.held = held

@functools.lru_cache
def cached(word): return VERSION

def late(sample):
    import imported_late

def closure(values): return lambda sample: log.info(values)

for transform in [
    lambda sample: pattern.sub("", sample), lambda sample: helpers.clean(sample),
    lambda sample: cached(sample), Constant(), Static(), Holder(words), late, closure([VERSION]),
    contextlib.contextmanager(lambda sample: VERSION),
]:
    print(digest(transform))
"""


def test_a_transform_is_the_same_in_the_next_process_until_something_that_it_uses_changes(tmp_path):
    def start(version, hash_seed):
        folder = tmp_path / hash_seed
        folder.mkdir()
        (folder / "helpers.py").write_text(f"def clean(sample): return {version}")
        (folder / "imported_late.py").write_text(f"AMOUNT = {version}")
        (folder / "main.py").write_text(_TRANSFORMS.replace("VERSION", version))
        settings = {**os.environ, "PYTHONHASHSEED": hash_seed}
        return subprocess.Popen([sys.executable, folder / "main.py"], stdout=subprocess.PIPE, env=settings)

    first, again, changed = (
        run.communicate()[0].split() for run in [start("1", "1"), start("1", "2"), start("2", "3")]
    )
    assert len(set(first)) == len(changed) == 9
    assert again == first
    assert set(changed).isdisjoint(first)


def test_a_model_counts_by_its_weights_and_not_by_their_address():
    def using(model):
        return lambda sample: model(sample)

    model = torch.nn.Linear(2, 2).bfloat16()
    same = copy.deepcopy(model)
    assert digest(using(model)) == digest(using(same))
    same.bias.data += 1
    assert digest(using(model)) != digest(using(same))
