"""What the third release first stores: datasets in place, first looks, and replaced or dropped fields."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

import streamshard as ss
from tests.golden import conversions
from tests.golden.pins import THIRD, command, digest

IN_PLACE = THIRD / "in-place"


def rows(count):
    """Rows that compress to almost nothing, and whose neighbours differ."""
    return pa.table({"text": [f"{n % 7} " * (1 + n % 3) for n in range(count)]})


def write_parquet(url, table, group, **options):
    url.parent.mkdir()
    pq.write_table(table, path := url.parent / "a.parquet", row_group_size=group, compression="zstd")
    ss.convert(path, url, in_place=True, workers=0, **options)


def write_many_arrow_rows(url):
    url.parent.mkdir()
    table, options = rows(4200), pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_file(path := url.parent / "a.arrow", table.schema, options=options) as writer:
        writer.write_table(table)
    ss.convert(path, url, in_place=True, workers=0)


def write_large_groups(url):
    """Its 80 row groups hold 5 MB each, so that the default buffer must grow."""
    group = pa.table({"text": ["a" * 500_000] * 10})
    write_parquet(url, pa.concat_tables([group] * 80), len(group), shard_size=1 << 30)


def write_first_look(url):
    ss.convert(rows(40).to_pylist(), url, limit=25, workers=0)


def write_dropped(url, index):
    ss.convert(rows(30).to_pylist(), url, workers=0)
    ss.add_fields(url, {"gone": [n % 2 for n in range(30)], "kept": list(range(30))}, index=index)
    ss.drop_fields(url, ["gone"])


LARGE_GROUPS = IN_PLACE / "large-groups/dataset"
WRITERS = {
    LARGE_GROUPS: write_large_groups,
    IN_PLACE / "many-parquet-rows/dataset": lambda url: write_parquet(url, rows(4300), 4200),
    IN_PLACE / "many-arrow-rows/dataset": write_many_arrow_rows,
    IN_PLACE / "first-look/dataset": lambda url: write_parquet(url, rows(40), 10, limit=25),
    THIRD / "first-look": write_first_look,
    THIRD / "dropped": lambda url: write_dropped(url, ["kept"]),
    THIRD / "dropped-index": lambda url: write_dropped(url, ["gone", "kept"]),
}
_KINDS = [IN_PLACE / name for name in ("index", "tokens/dataset", "parquet/dataset", "arrow/dataset")]
URLS = {url.relative_to(THIRD).as_posix(): url for url in (*_KINDS, THIRD / "replaced", *WRITERS)}


def facts(url):
    """All that describes the dataset. The samples of the large row groups are too large to read in a quick test."""
    found = conversions.outcome(url) if url == LARGE_GROUPS else conversions.full_outcome(url)
    return found | {"limit": json.loads(command("info", url, "--json")).get("limit")}


def on_ranks(url, world_size):
    source = ss.open(url)
    return ss.Dataset(source, batch_size=1 + len(source) // 20, seed=3, rank=0, world_size=world_size)


def rest(url, cursor):
    """Digests of the ids that follow the cursor, on two ranks and on three."""
    found = []
    for world_size in (2, 3):
        dataset = on_ranks(url, world_size)
        dataset.load_state_dict({"cursor": cursor})
        found.append(digest([dataset.ids(step, rank) for step in range(1, len(dataset)) for rank in range(world_size)]))
    return found


def pin(name):
    url = URLS[name]
    cursor = on_ranks(url, 2).state_dict(step=1)["cursor"]
    return {"facts": facts(url), "cursor": cursor, "rest": rest(url, cursor)}
