"""Whether a model keeps the samples of a packed row from attending to one another."""

from __future__ import annotations

import inspect
import sys
from typing import Any

import torch

from streamshard.errors import SettingsError

OLDEST_TRANSFORMERS = (5, 27)  # Before it, models such as OPT and Falcon do not find the bounds in position_ids.
_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
_INSTEAD = "Use max_tokens= in place of pack=, and leave out varlen."


def check_keeps_apart(model: torch.nn.Module) -> None:
    """Raises if this model would let the samples of a packed row see one another."""
    if problem := leak_of(model):
        raise SettingsError(problem)


def leak_of(model: torch.nn.Module) -> str | None:
    """Why packed rows are wrong for this model and what to do, or None if they are right."""
    if not isinstance(model, torch.nn.Module):
        raise SettingsError(f"model must be a torch module, not {model!r:.80}.")
    transformers = sys.modules.get("transformers")
    inner = (module for module in model.modules() if transformers and isinstance(module, transformers.PreTrainedModel))
    if (pretrained := next(inner, None)) is None:
        return None  # What a model of the user's own does with position_ids is up to it.
    assert transformers
    name = type(pretrained).__name__
    if tuple(map(int, transformers.__version__.split(".")[:2])) < OLDEST_TRANSFORMERS:
        needed = ".".join(map(str, OLDEST_TRANSFORMERS))
        return (
            f"With transformers {transformers.__version__}, {name} may let the samples of a packed row see one "
            f"another. Upgrade it: pip install 'transformers>={needed}'."
        )
    if not _reads_positions(pretrained):
        return f"{name} would let the samples of a packed row see one another. {_INSTEAD}"
    return None


def _reads_positions(model: Any) -> bool:
    """Whether `position_ids` tell all of a model's layers where a sample starts. Recurrent ones do not read them."""
    layers = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    return layers <= _ATTENTION and "position_ids" in inspect.signature(type(model).forward).parameters
