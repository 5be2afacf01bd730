"""The arguments with which the Hugging Face trainers make batches. The Dataset does that, so they must agree."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from streamshard.batching.fields import LOSS_MASKS
from streamshard.errors import SettingsError
from streamshard.integrations.checks import causal_lm_of
from streamshard.integrations.evaluation_data import fits
from streamshard.training.dataset import Dataset

_PACK = "Pass pack= to the Dataset"
_CUT = "Cut long samples with source.truncate(n), or leave them out with where"
_MASK = "Convert with --chat, whose loss mask causal_lm uses, or name a stored mask with causal_lm(mask=)"
_TEXT = "Choose the text when converting, with --text or --chat"
# What does the work of each argument here.
_TRAINER_ADVICE = {
    "per_device_train_batch_size": "Pass batch_size= to the Dataset",
    "auto_find_batch_size": "Pass batch_size= or max_tokens= to the Dataset",
    "data_seed": "Pass seed= to the Dataset",
    "dataloader_drop_last": 'Pass tail="drop" to the Dataset',
    "train_sampling_strategy": "Pass shuffle=, bucket= or max_tokens= to the Dataset",
    "num_train_epochs": "A recipe runs once, so set its length in its phases",
}
TRL_ADVICE = {
    "packing": _PACK,
    "eval_packing": _PACK,
    "packing_strategy": "Pass pack= and pack_whole= to the Dataset",
    "max_length": _CUT,
    "truncation_mode": _CUT,
    "padding_free": "Pass varlen=True to causal_lm",
    "pad_to_multiple_of": "Pass it to the Dataset",
    "shuffle_dataset": "Pass shuffle= to the Dataset",
    "assistant_only_loss": _MASK,
    "completion_only_loss": f"{_MASK}. causal_lm(mask=False) learns every token",
    "dataset_text_field": _TEXT,
    "formatting_func": _TEXT,
    "chat_template_path": "Convert with --chat-template",
    "precompute_ref_log_probs": "The reference model runs at each step",
}


def check_training_arguments(args: Any, dataset: Dataset) -> None:
    """Raises if a `TrainingArguments` asks for other batches than the Dataset makes."""
    settings, layout = dataset.planner.settings, dataset.planner.layout
    strategies = {"sequential": not settings.shuffle, "group_by_length": settings.bucket}
    agrees = {
        "per_device_train_batch_size": args.per_device_train_batch_size in layout.batch_sizes,
        "data_seed": args.data_seed == settings.seed,
        "dataloader_drop_last": settings.tail == "drop" or dataset.recipe is not None,
        "train_sampling_strategy": strategies.get(args.train_sampling_strategy, False),
        "num_train_epochs": dataset.recipe is None or args.max_steps > 0 or args.num_train_epochs <= 1,
    }
    _refuse_others(_changed(args, _TRAINER_ADVICE), agrees, _TRAINER_ADVICE)


def check_trl_arguments(config: Any, formatting_func: object, dataset: Dataset) -> None:
    """Raises if an `SFTConfig` or a `DPOConfig` asks for other batches than the Dataset makes."""
    given = _changed(config, TRL_ADVICE)
    if formatting_func is not None:
        given["formatting_func"] = formatting_func
    settings = dataset.planner.settings
    causal = causal_lm_of(dataset)
    is_masked = _is_masked(dataset)
    longest, multiple = given.get("max_length"), given.get("pad_to_multiple_of")
    widths = settings.pack or dataset.options.multiple
    agrees = {
        "packing": settings.pack,
        "eval_packing": settings.pack or not given.get("eval_packing"),
        "max_length": not longest or 0 < settings.pack <= longest or fits(dataset.source, longest),
        "padding_free": settings.pack or (causal and causal.varlen),
        "pad_to_multiple_of": not multiple or widths % multiple == 0,
        "shuffle_dataset": settings.shuffle,
        "assistant_only_loss": is_masked,
        "completion_only_loss": is_masked == bool(given.get("completion_only_loss") or "assistant_only_loss" in given),
    }
    _refuse_others(given, agrees, TRL_ADVICE)


def _is_masked(dataset: Dataset) -> bool:
    """Whether `causal_lm` learns only the tokens that a mask or stored labels choose."""
    if (causal := causal_lm_of(dataset)) is None:
        return False
    is_stored = any(name.endswith((*LOSS_MASKS, "labels")) for name in dataset.source.schema.names)
    return bool(causal.mask or causal.labels or (causal.mask is None and is_stored))


def _changed(config: Any, names: Mapping[str, str]) -> dict[str, Any]:
    """The values of those of these arguments that a config has, and that are not its defaults."""
    values = {name: getattr(config, name) for name in names if hasattr(config, name)}
    return {name: value for name, value in values.items() if value != getattr(type(config), name)}


def _refuse_others(given: Mapping[str, Any], agrees: Mapping[str, object], advice: Mapping[str, str]) -> None:
    """Raises, with its advice, for the first given argument that does not agree with the Dataset."""
    for name, value in given.items():
        if not agrees.get(name):
            raise SettingsError(
                f"{name}={value!r:.80} would have no effect, since the Dataset makes the batches. {advice[name]}. "
                f"Then leave {name} out."
            )
