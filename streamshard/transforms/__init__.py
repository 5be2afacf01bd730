"""Ready-made transforms. They are classes underneath, so that readers and spawned workers can unpickle them."""

from streamshard.batching.fields import IGNORED
from streamshard.transforms.causal import CausalLM, causal_lm, sample_bounds
from streamshard.transforms.normalization import Normalize, normalize
from streamshard.transforms.pairs import Preference, Seq2Seq, preference, seq2seq

ModelInputs = CausalLM | Preference | Seq2Seq  # The transforms that turn a batch into a model's arguments.
READY_MADE = (CausalLM, Normalize, Preference, Seq2Seq)  # They draw no random numbers, and need no torch.

__all__ = [
    "IGNORED",
    "READY_MADE",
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
