"""Conversions that a release got right. Each case writes a dataset at the URL that it is given."""

import gzip
import json
import random

import numpy as np
import pyarrow as pa
import torch

import streamshard as ss
from streamshard._proto import format_pb2
from tests.golden.pins import FIRST, SECOND, command, digest

RAW, RAW_2 = FIRST / "raw", SECOND / "raw"

# The arguments of `streamshard convert`, run in the folder of raw files.
COMMANDS = [
    "lines.txt",
    "lines.txt --text-by paragraph",
    "lines.txt utf-16.txt --text-by file",
    "utf-16.txt",
    "windows-1252.txt",
    "shift-jis.txt --encoding shift-jis",
    "rows.csv",
    "rows.csv.gz",
    "rows.csv --type id=string --type score=float32 --type label=uint8",
    "rows.csv --keep text --index label",
    "rows.tsv",
    "no-header.csv --no-header --delimiter |",
    "semicolons.csv",
    "semicolons.csv --skip-lines 1 --decimal ,",
    "rows.jsonl",
    "rows.jsonl.gz",
    "rows.jsonl.zst",
    "rows.jsonl.bz2",
    "rows.jsonl.xz",
    "rows.jsonl --format text",
    "rows.jsonl --keep text --keep id",
    "rows.jsonl --drop score --drop good",
    "rows.jsonl --index label --index good",
    "rows.jsonl --length id",
    "rows.jsonl --length score --length-scale 1000",
    "rows.jsonl --tokenizer bytes",
    "rows.jsonl --tokenizer bytes --eos --keep tokens",
    "rows.jsonl --tokenizer tokenizer.json",
    "rows.jsonl --tokenizer tokenizer.json --eos --drop text",
    "rows.jsonl --tokenizer tokenizer.json --eos-token [CLS]",
    "rows.jsonl --tokenizer tokenizer.json --special-tokens",
    "rows.json",
    "wrapped.json --records data.rows",
    "nested.jsonl",
    "nested.jsonl --text code --tokenizer bytes",
    "nested.jsonl --type turns=json --type meta.score=float16 --type ids=list<int16> --type code=int",
    "bad.jsonl --on-error skip",
    "parts",
    "parts/*.jsonl",
    "rows.jsonl rows.tsv rows.arrows",
    "rows.parquet",
    "rows.parquet --keep vector --keep meta --index label --type label=int8",
    "rows.arrow",
    "rows.arrows",
    "huggingface",
    "rows.npy",
    "fortran.npy",
    "one-axis.npy",
    "structured.npy",
    "rows.npz --index y",
    "rows.pb --proto rows.proto --message Root --records rows",
    "rows.pb --proto rows.desc --message Root --format protobuf",
    "delimited.pb --proto rows.desc --message Row --format protobuf-delimited",
    "rows.tfrecord",
    "rows.tfrecord --type text=string --index label",
    "sequences.tfrecord",
    "items.tar",
    "items.tgz --type cls=int --index cls --type txt=string",
    "mds",
    "images",
    "images --drop label",
    "audio",
    "parts --format files",
]

# Those of the second release, run in its own folder. `{raw}` is the folder of the first.
CHAT = "--tokenizer bytes --chat-template plain.jinja"
COMMANDS_2 = [
    f"chats.jsonl --chat messages {CHAT}",
    f"chats.jsonl --chat messages --tools tools {CHAT} --keep tokens",
    "chats.jsonl --chat messages --tokenizer bytes --chat-template generation.jinja --drop messages",
    "chats.jsonl --chat messages --tokenizer model/tokenizer.json",
    "chats.jsonl --chat messages --tokenizer model/tokenizer.json --literal-specials",
    f"sharegpt.jsonl --chat conversations {CHAT}",
    f"pairs.jsonl --chat chosen --chat rejected --prompt prompt {CHAT}",
    "pairs.jsonl --text prompt --text chosen --tokenizer bytes --eos",
    "pairs.jsonl --length prompt --length rejected",
    "pairs.jsonl --apart chosen --apart rejected",
    "megatron.idx",
    "datatrove.ds",
    "llmc.bin",
    "bare.bin --format tokens --dtype uint16 --split-on 50256",
    "tokens.npy --format tokens --split-on 50256",
    "arrays --format arrays",
    "speech.jsonl --file audio --root {raw}",
    "speech.jsonl --file audio --file picture --root {raw} --apart picture_data",
    "clips.tsv --file audio --offset offset --duration duration",
    "quotes.csv --quote none",
    "quotes.csv --quote '",
    "keys.tar --index json.width --length json.duration --length-scale 1000",
]

# The same for the public files, run in the folder that holds corpora/ and formats/. A pattern stands for a case a file.
PUBLIC_FILES = [
    "formats/arrow/*.arrow",
    "formats/csv/*.csv",
    "formats/folder/*",
    "formats/hf/pusht",
    "formats/json/*.json",
    "formats/mds/*",
    "formats/np[yz]/*",
    "formats/parquet/*.parquet",
    "formats/text/*.txt",
    "formats/tfrecord/*",
    "formats/tsv/*.tsv",
    "formats/webdataset/*",
    "corpora/*",
]
PUBLIC_COMMANDS = [
    "formats/protobuf/*.pb --proto {raw}/public.proto --message Feed --records entity",
    "formats/protobuf/*.gz --proto {raw}/public.proto --message Reactions --records reactions",
    "corpora/gsm8k-train.jsonl --text question --tokenizer bytes --eos",
    "corpora/banking77-train.csv --tokenizer bytes --index category",
    "corpora/tinyshakespeare.txt --text-by paragraph --tokenizer bytes --keep tokens",
]


def public_pin_name(line):
    """pyarrow 18 writes one block of this nested file in fewer bytes than later versions, with the same samples."""
    return f"{line} with pyarrow 18" if line == "corpora/taskmaster.json" and pa.__version__.startswith("18.") else line


# Where a release's default was wrong, these flags ask for what it gave.
FORMER_DEFAULTS = {
    "windows-1252.txt": "--encoding windows-1252",
    "rows.jsonl --tokenizer tokenizer.json": "--no-special-tokens",
    "rows.jsonl --tokenizer tokenizer.json --eos --drop text": "--no-special-tokens",
    "rows.jsonl --tokenizer tokenizer.json --eos-token [CLS]": "--no-special-tokens",
    "chats.jsonl --chat messages --tokenizer model/tokenizer.json": "--no-literal-specials",
}


def run_command(line, url):
    words = f"{line} {FORMER_DEFAULTS.get(line, '')}".split()
    command("convert", *(word.format(raw=RAW) for word in words), "-o", url, "--workers", 0)


def outcome(url):
    facts = json.loads(command("info", url, "--json"))
    return {key: facts[key] for key in ("fingerprint", "samples", "index", "classes")}


def full_outcome(url):
    """This has the samples too, since a fingerprint leaves out the fields that were added."""
    facts = json.loads(command("info", url, "--json"))
    groups = [{key: group[key] for key in ("fields", "index", "added")} for group in facts["groups"]]
    kept = {key: facts[key] for key in ("length", "further_lengths")}
    # The second release goes by this field when it reads the dataset.
    kept["order"] = format_pb2.Manifest.FromString((url / "manifest.pb").read_bytes()[8:-4]).order
    return outcome(url) | kept | {"groups": groups, "content": digest(list(ss.open(url)))}


def draws():
    """A number from each of the three global generators, drawn in ways that their libraries keep stable."""
    return [int(torch.rand(()) * 2**24), int(np.random.randint(2**24)), int(random.random() * 2**24)]


def with_draws(sample):
    return {**sample, "draws": draws()}


def joined(sample):
    return {"text": f"{sample['id']}: {sample['text']}", "half": sample["score"] / 2}


def sample_of(n):
    return {
        "id": n,
        "label": n % 3,
        "text": "é" * (n % 7),
        "weight": n / 4 if n % 5 else None,
        "meta": {"good": n % 2 == 0, "words": ["a"] * (n % 3)},
        "frames": np.full((1 + n % 4, 2), n, np.float32),
        "pixels": torch.full((2, 2), n % 256, dtype=torch.uint8),
    }


class Drawing:
    """A map-style dataset that augments its samples."""

    def __len__(self):
        return 40

    def __getitem__(self, n):
        return with_draws({"id": n})


def converting(inputs, *transform, **options):
    """`inputs` is the name of a raw file, or a function that makes them."""

    def convert(url, workers=0):
        ss.convert(inputs() if callable(inputs) else RAW / inputs, url, *transform, workers=workers, **options)

    return convert


def writing(numbers, **options):
    def write(url):
        with ss.Writer(url, **options) as writer:
            for n in numbers:
                writer.write(sample_of(n))

    return write


def in_turn(*steps):
    return lambda url: [step(url) for step in steps]


def write_tables(url):
    with ss.Writer(url, length="seconds", length_scale=1000, block_size=600) as writer:
        writer.write_table(pa.table({"id": range(90), "seconds": np.arange(90) / 8}))
        writer.write({"id": 90, "seconds": 0.25})
        writer.write_table(pa.table({"id": [91], "seconds": [3.5]}))


def merge(url):
    converting("rows.jsonl", block_size=600)(first := url.with_name("first"))
    converting("rows.tsv")(second := url.with_name("second"))
    ss.merge([first, second], url)
    ss.merge([first], url, append=True)


def borrow_classes(url):
    converting("images")(first := url.with_name("first"))
    converting("more-images", classes_from=first)(url)


# These take `workers` too, which must change nothing.
DRAWING = {
    "draws from files": converting(lambda: [RAW / "rows.jsonl", RAW / "rows.tsv", RAW / "rows.arrows"], with_draws),
    "draws from an iterable": converting(lambda: ({"id": n} for n in range(300)), with_draws),
    "draws in a map-style dataset": converting(Drawing, lambda sample: sample | {"more": draws()}),
}
PROGRAMS = DRAWING | {
    "draws in an append": in_turn(*[converting("rows.jsonl", with_draws, append=True)] * 2),
    "a transform of JSON": converting("rows.jsonl", joined, tokenizer="bytes", eos=True, keep=["tokens", "half"]),
    "a transform of CSV": converting("rows.csv", [joined, with_draws]),
    "JSON through a transform, unchanged": converting("rows.jsonl", dict, index="label"),
    "nested JSON through a transform, unchanged": converting("nested.jsonl", dict),
    "Parquet through a transform, unchanged": converting("rows.parquet", dict),
    "small blocks and shards": converting("lines.txt", tokenizer="bytes", block_size=1000, shard_size="2KiB"),
    "types as a dict": converting("rows.jsonl", type={"id": "string", "good": "int8"}),
    "a list": converting(lambda: list(map(sample_of, range(40))), index="label"),
    "a generator": converting(lambda: map(sample_of, range(40)), block_size=2000),
    "items that are not dicts": converting(lambda: range(20), sample_of),
    "a Source": converting(lambda: ss.open(FIRST / "tokens").where("label", "<", 2)),
    "a Writer": writing(range(40)),
    "a Writer with options": writing(range(200), length="text", index=["label"], block_size=2000, shard_size=3000),
    "a Writer of tables": write_tables,
    "a Writer that appends": in_turn(writing(range(30)), writing(range(30, 50), mode="append")),
    "a Writer that overwrites": in_turn(writing(range(30)), writing(range(30, 50), mode="overwrite")),
    "an append that widens": in_turn(converting("parts/part-0.jsonl"), converting("parts/part-1.jsonl", append=True)),
    "an append of classes": in_turn(converting("more-images"), converting("images", append=True)),
    "classes from another dataset": borrow_classes,
    "a merge": merge,
}


def adding(*values, **options):
    return lambda url: ss.add_fields(url, *values, workers=0, **options)


def added_draws(sample):
    return {"twice": 2 * sample["id"], "draws": draws()}


def add_by_key(url):
    ss.convert(RAW_2 / "pairs.jsonl", url, workers=0)
    command("add", url, RAW_2 / "clusters.csv", "--on", "key", "--index", "cluster")


PROGRAMS_2 = {
    "fields by position": in_turn(writing(range(40)), adding({"rank": np.arange(40, dtype=np.int16)}, index=["rank"])),
    "fields by key": add_by_key,
    "draws in added fields": in_turn(writing(range(200), block_size=2000, shard_size=3000), adding(added_draws)),
    "an index of a stored field": in_turn(writing(range(40)), adding(index=["text", "weight"])),
    "an append to fields apart": in_turn(
        writing(range(30), apart=["frames"]), writing(range(30, 50), apart=["frames"], mode="append")
    ),
}


def run_program(name, url):
    (PROGRAMS | PROGRAMS_2)[name](url)


# Files that are large enough to be cut into parts and chunks, whose edges end blocks: a header, and a line's pattern.
LARGE = {
    "large.txt": ("", "{n} {text}\n"),
    "large.csv": ("id,text\n", '{n},"{text}"\n'),
    "large.jsonl": ("", '{{"id": {n}, "text": "{text}"}}\n'),
    "large.jsonl.gz": ("", '{{"id": {n}, "text": "{text}"}}\n'),
}


def convert_large(name, url):
    header, line = LARGE[name]
    data = (header + "".join(line.format(n=n, text="word " * (1 + n * n % 199)) for n in range(40_000))).encode()
    url.with_name(name).write_bytes(gzip.compress(data, 1) if name.endswith(".gz") else data)
    ss.convert(url.with_name(name), url, workers=0)
