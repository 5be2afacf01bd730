"""Fine-tunes a Hugging Face model on questions and answers, learning only the answers. Run again, it resumes.

pip install 'streamshard[transformers]'
python examples/fine_tune.py gsm8k-train.jsonl run --steps 20                    # packed rows
python examples/fine_tune.py gsm8k-train.jsonl other --steps 20 --batch budget   # padded rows of like length

Each line of the file has a "question" and an "answer".
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import streamshard as ss

CHECKPOINT_EVERY = 100
BATCHING = {"packed": {"pack": 512, "batch_size": 2}, "budget": {"max_tokens": 1024}}


def convert(questions: str, url: Path, name: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)

    def tokenize(sample: dict) -> dict:
        question = tokenizer.encode(sample["question"] + "\n")
        answer = [*tokenizer.encode(sample["answer"], add_special_tokens=False), tokenizer.eos_token_id]
        return {"tokens": question + answer, "loss_mask": [False] * len(question) + [True] * len(answer)}

    ss.convert(questions, url, sample_transform=tokenize)


def train(url: Path, checkpoint: Path, name: str, batching: dict, steps: int) -> None:
    model = AutoModelForCausalLM.from_pretrained(name).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    transform = ss.transforms.causal_lm(model=model)
    loader = ss.Loader(ss.Dataset(url, seed=7, transform=transform, **batching))

    parts, step = {"model": model, "optimizer": optimizer, "data": loader}, 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        step = saved["step"]
        for key, part in parts.items():
            part.load_state_dict(saved[key])

    while step < steps:
        for batch in loader:
            step += 1
            torch.manual_seed(step)  # So that dropout repeats after a resume too.
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(json.dumps({"step": step, "shape": batch["input_ids"].shape, "loss": loss.item()}), flush=True)
            if step % CHECKPOINT_EVERY == 0 or step == steps:
                # Renamed into place, so that a kill never leaves half a checkpoint.
                unfinished = checkpoint.with_suffix(".partial")
                torch.save({"step": step} | {key: part.state_dict() for key, part in parts.items()}, unfinished)
                unfinished.replace(checkpoint)
            if step == steps:
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions")
    parser.add_argument("folder", type=Path, help="for the dataset and the checkpoint")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--batch", choices=BATCHING, default="packed")
    parser.add_argument("--steps", type=int, default=20, help="in all, counting those of earlier runs")
    options = parser.parse_args()
    data = options.folder / "data"
    try:
        ss.open(data)
    except ss.NotFoundError:
        convert(options.questions, data, options.model)
    train(data, options.folder / "checkpoint.pt", options.model, BATCHING[options.batch], options.steps)
