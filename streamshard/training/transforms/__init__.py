"""Ready-made transforms. They are classes underneath, so that spawned workers can unpickle them."""

from streamshard.training.transforms.causal import CausalLM, causal_lm, sample_bounds
from streamshard.training.transforms.normalization import Normalize, normalize
from streamshard.training.transforms.pairs import Preference, Seq2Seq, preference, seq2seq
from streamshard.training.transforms.tokens import IGNORED

ModelInputs = CausalLM | Preference | Seq2Seq  # The transforms that turn a batch into a model's arguments.

__all__ = [
    "IGNORED",
    "CausalLM",
    "ModelInputs",
    "Normalize",
    "Preference",
    "Seq2Seq",
    "causal_lm",
    "normalize",
    "preference",
    "sample_bounds",
    "seq2seq",
]
