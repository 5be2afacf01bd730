"""Runs that the releases plan differently by default. A cursor brings its own rule along."""

import tempfile
from pathlib import Path

import streamshard as ss
from tests.golden.orders import stored
from tests.golden.pins import digest
from tests.golden.recipes import loaders

TEMPLATE = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<e>{% endfor %}{{ '<a>' * add_generation_prompt }}"
KEPT = ["_id", "_source", "tokens", "tokens_lengths", "source", "target"]


def write_chats(url):
    """Chats of 14 to 110 tokens."""
    words = (("q" * (1 + n * 37 % 61), "a" * (1 + n * n % 41)) for n in range(150))
    chats = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in words]
    with tempfile.TemporaryDirectory() as folder:
        (template := Path(folder) / "template.jinja").write_text(TEMPLATE)
        ss.convert(chats, url, tokenizer="bytes", chat="messages", chat_template=template, block_size=3000, workers=0)


def chats_and_text():
    return {"chats": stored("chats").select("tokens"), "books": stored("books").select("tokens")}


def recipe(sources, *phases):
    return lambda: ss.Recipe(sources(), [ss.Phase(**one) for one in phases])


CHAT_RECIPE = recipe(chats_and_text, {"steps": 4, "weights": {"chats": 2, "books": 1}}, {"steps": 20, "pack": 200})
# A source, and the options of its Dataset.
EITHER = {
    "chats": (lambda: stored("chats"), {"pack": 128, "batch_size": 2}),
    "chats and text": (lambda: ss.mix(chats_and_text(), by="tokens"), {"pack": 128, "batch_size": 2, "order": 2}),
    "chats in a recipe": (CHAT_RECIPE, {"pack": 128, "batch_size": 2}),
    "groups": (lambda: stored("talks"), {"batch_size": 7, "group_by": "lang", "tail": "drop"}),
    "truncated pairs": (lambda: stored("pairs").truncate(12), {"max_tokens": 120}),
    "truncated pairs in a recipe": (
        recipe(lambda: {"pairs": stored("pairs").truncate(12)}, {"steps": 30}),
        {"max_tokens": 120},
    ),
}
RUNS = EITHER | {
    "long chats": (lambda: stored("chats"), {"pack": 64, "batch_size": 2}),
    "long chats, whole": (lambda: stored("chats"), {"pack": 64, "batch_size": 2, "pack_whole": True}),
    "long chats in a recipe": (CHAT_RECIPE, {"pack": 64, "batch_size": 2}),
}
NEW_RUNS = {f"{name}, anew": run for name, run in EITHER.items()}


def cursor_of(name):
    """The cursor of a new run after six steps on two ranks."""
    return loaders(*(RUNS | NEW_RUNS)[name], 2)[0].dataset.state_dict(step=6)["cursor"]


def rest(name, cursor):
    """Digests of what follows on two ranks and on three, and of a further epoch from the cursor that those write."""
    make, options = (RUNS | NEW_RUNS)[name]
    found = []
    for world_size in (2, 3):
        ranks = loaders(make, options, world_size, cursor)
        batches = [batch for loader in ranks for batch in loader]
        batches += loaders(make, options, world_size, ranks[0].state_dict()["cursor"])[0]
        found.append(digest([{key: batch[key] for key in KEPT if key in batch} for batch in batches]))
    return found


def pin(name):
    cursor = cursor_of(name)
    return {"cursor": cursor, "rest": rest(name, cursor)}
