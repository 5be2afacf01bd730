"""The raw files of three jobs on text, and small models for them."""

import json

from tests.models import END, save_tokenizer

TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def write_lines(folder, records):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(folder / "train.jsonl")


def turn(role, content):
    return [{"role": role, "content": content}]


def write_chats(folder):
    chats = (turn("user", f"{n} + {n}?") + turn("assistant", f"{n + n}" + "!" * (n % 7)) for n in range(24))
    return write_lines(folder, ({"messages": chat} for chat in chats))


def write_preferences(folder):
    records = [
        {
            "prompt": turn("user", f"{n} + {n}?"),
            "chosen": turn("assistant", f"{n + n}" + "!" * (n % 7)),
            "rejected": turn("assistant", "No. " * (n % 4) + "Never."),
        }
        for n in range(16)
    ]
    return write_lines(folder, records)


def write_translations(folder):
    return write_lines(folder, ({"en": "very " * (n % 7) + "good", "de": "sehr " * (n % 5) + "gut"} for n in range(24)))


def add_chat_template(folder):
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def save_translator(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 257, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 1}
    config = transformers.T5Config(decoder_start_token_id=256, eos_token_id=256, **sizes)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    save_tokenizer(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
    return str(folder)
