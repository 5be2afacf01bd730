"""Tiny vision-language models with their real processors, and chats with images."""

import functools
import io
import json

import numpy as np
from PIL import Image

from tests.models import save_tokenizer

IMAGE_TOKEN = 257
SPECIALS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", "<s>"]
SPECIALS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role[0] }}:{% for part in turn.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {"model_type": "llama", "vocab_size": 258 + len(SPECIALS), "initializer_range": 0.3, **SIZES}
VISION = {"image_size": 16, "patch_size": 8, "initializer_range": 0.3, **SIZES}


def save_processor(folder, family, side=16):
    """SmolVLM's cuts an image into tiles. LLaVA's gives each image four tokens, and each text a start token."""
    import tokenizers
    import transformers as hf

    save_tokenizer(folder)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(SPECIALS)
    if family == "llava":
        start = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=start)
    named = {"bos_token": "<s>", "eos_token": "<end_of_utterance>", "pad_token": "<end_of_utterance>"}
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, **named)
    if family == "llava":
        images = hf.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size={"height": side, "width": side})
        processor = hf.LlavaProcessor(images, tokenizer, patch_size=8, chat_template=TEMPLATE)
    else:
        images = hf.Idefics3ImageProcessorPil(size={"longest_edge": 2 * side}, max_image_size={"longest_edge": side})
        processor = hf.Idefics3Processor(images, tokenizer, image_seq_len=1, chat_template=TEMPLATE)
    processor.save_pretrained(folder)
    return folder


@functools.cache
def processor_in(folder):
    import transformers

    return transformers.AutoProcessor.from_pretrained(folder)


def model_of(family):
    """Only its language model learns, since a batch without images gives the other parts no gradient."""
    import torch
    import transformers as hf

    torch.manual_seed(0)
    if family == "llava":
        vision = {"model_type": "clip_vision_model", **VISION}
        config = hf.LlavaConfig(
            vision_config=vision, text_config=dict(TEXT), image_token_index=IMAGE_TOKEN, vision_feature_layer=-1
        )
        model = hf.LlavaForConditionalGeneration(config)
    else:
        config = hf.Idefics3Config(vision_config=dict(VISION), text_config=dict(TEXT), image_token_id=IMAGE_TOKEN)
        model = hf.Idefics3ForConditionalGeneration(config)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in name for part in ("vision", "connector", "projector")))
    return model


def png(seed, width=32, height=32):
    pixels = np.random.default_rng(seed).integers(0, 256, (2, 2, 3), np.uint8)
    Image.fromarray(pixels).resize((width, height)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def opened(files):
    return [Image.open(io.BytesIO(file)) for file in files]


def chat(images, question="Why?", answer="So"):
    return [
        {"role": "user", "content": [*[{"type": "image"}] * images, {"type": "text", "text": question}]},
        {"role": "assistant", "content": [{"type": "text", "text": answer}]},
    ]


def chats():
    """Seven chats, with no image, one or two, of several shapes."""
    files = [[png(3 * n + k, 32, 16 << (n + k) % 2) for k in range((n + 1) % 3)] for n in range(7)]
    return [{"messages": chat(len(own), "?" * (n + 1), "So" + "!" * n), "images": own} for n, own in enumerate(files)]


def write_chats(folder):
    """The chats as `train.jsonl`, with the paths of their images."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = []
    for number, sample in enumerate(chats()):
        names = [f"{number}-{place}.png" for place in range(len(sample["images"]))]
        for name, file in zip(names, sample["images"], strict=True):
            (folder / name).write_bytes(file)
        lines.append(json.dumps(sample | {"images": names}) + "\n")
    (folder / "train.jsonl").write_text("".join(lines))
    return folder / "train.jsonl"
