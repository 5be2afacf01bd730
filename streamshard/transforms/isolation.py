"""Whether a Hugging Face model keeps the samples of a packed row from attending to one another."""

from __future__ import annotations

import inspect
import sys
from typing import TYPE_CHECKING, Any

from streamshard.errors import SettingsError

if TYPE_CHECKING:
    import torch

OLDEST_TRANSFORMERS = (5, 27)  # Before it, models such as OPT and Falcon do not find the bounds in position_ids.
_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
_MASK_MAKERS = {"create_causal_mask", "create_sliding_window_causal_mask", "create_masks_for_generate"}
# These look like the models that work, but keep position_ids from their mask, or count them from another start.
_EXCEPTIONS = {"big_bird", "camembert", "data2vec-text", "git", "megatron-bert", "rembert", "xmod"}


def is_older(version: str, oldest: tuple[int, int]) -> bool:
    """Whether a library's version comes before this major and minor one."""
    return tuple(map(int, version.split(".")[:2])) < oldest


def leak_of(model: torch.nn.Module) -> str | None:
    """Why packed rows are wrong for this model and what to do, or None if they are right."""
    if (pretrained := _pretrained_in(model)) is None:
        return None  # What a model of the user's own does with position_ids is up to it.
    name = type(pretrained).__name__
    version = sys.modules["transformers"].__version__
    if is_older(version, OLDEST_TRANSFORMERS):
        needed = ".".join(map(str, OLDEST_TRANSFORMERS))
        return (
            f"With transformers {version}, {name} may let the samples of a packed row see one another. "
            f"Upgrade it: pip install 'transformers>={needed}'."
        )
    if _has_spatial_positions(pretrained) or not (_has_only_attention(pretrained) and _masks_by_position(pretrained)):
        return (
            f"{name} would let the samples of a packed row see one another. "
            "Use max_tokens= in place of pack=, and leave out varlen."
        )
    return None


def needs_one_row(model: torch.nn.Module) -> bool:
    """Whether a model, such as Falcon, keeps the bounds from FlashAttention, which then finds them only in one row."""
    if (pretrained := _pretrained_in(model)) is None or leak_of(model):
        return False
    from transformers.utils.generic import is_flash_attention_requested

    return is_flash_attention_requested(pretrained.config.get_text_config()) and not pretrained.is_backend_compatible()


def _pretrained_in(model: torch.nn.Module) -> Any:
    """The Hugging Face model inside any wrappers, or None."""
    if not hasattr(model, "modules"):
        raise SettingsError(f"model must be a torch module, not {model!r:.80}.")
    if (transformers := sys.modules.get("transformers")) is None:
        return None
    return next((module for module in model.modules() if isinstance(module, transformers.PreTrainedModel)), None)


def _has_spatial_positions(model: Any) -> bool:
    """Whether a model gives a token several positions (M-RoPE), so that `position_ids` show no bounds."""
    return any(hasattr(module, "get_rope_index") or hasattr(module, "mrope_section") for module in model.modules())


def _has_only_attention(model: Any) -> bool:
    """Whether no layer is recurrent or convolving, which would carry state from one sample into the next."""
    return set(getattr(model.config.get_text_config(), "layer_types", None) or ()) <= _ATTENTION


def _masks_by_position(model: Any) -> bool:
    """Whether a model takes `position_ids`, and has its mask made by transformers, which finds the bounds in them."""
    config = model.config.get_text_config()
    if config.model_type in _EXCEPTIONS or "roberta" in config.model_type:
        return False
    forwards = [vars(base)["forward"] for base in type(model).__mro__ if "forward" in vars(base)]
    takes_positions = any("position_ids" in inspect.signature(forward).parameters for forward in forwards)
    files = {base.__module__ for module in model.modules() for base in type(module).__mro__}
    own_files = (sys.modules.get(name) for name in files if name != "transformers.generation.utils")
    return takes_positions and any(hasattr(file, maker) for file in own_files for maker in _MASK_MAKERS)
