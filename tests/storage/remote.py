"""A small dataset on the S3 server, and plain HTTP access to it."""

import json

import fsspec

import streamshard as ss
from tests.datasets import long_tailed, plain, write_tokens
from tests.servers import BUCKET, WEED

SHARD = r"GET \S+/shard-"


def write(url, options=None):
    """Enough blocks and shards for an epoch to take dozens of requests."""
    return write_tokens(url, long_tailed(1500), storage_options=options, block_size="2KiB", shard_size="32KiB")


def name_like_shards(folder, count):
    """Fills a folder with empty files that `clean` lists and spares."""
    (folder / "unfinished").mkdir(exist_ok=True)  # To miss a folder, the Hub's client lists the one above it again.
    for number in range(count):
        (folder / f"shard-{number:032}.zst").touch()


def loader_of(source, **options):
    return ss.Loader(ss.Dataset(source, batch_size=25, seed=3, with_ids=True, buffer_size="32KiB"), **options)


def epoch_of(source, **options):
    return [plain(batch) for batch in loader_of(source, **options)]


def counters(source):
    """What a source has asked of its storage since it was opened."""
    return ss.Loader(ss.Dataset(source, batch_size=1)).metrics()


def files_of(place):
    return fsspec.filesystem("s3", **place.options)


def make_public(place):
    """Lets anyone read the prefix, with no signature."""
    statement = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": ["s3:GetObject"],
        "Resource": f"arn:aws:s3:::{BUCKET}/*",
    }
    if WEED:
        policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
        files_of(place).call_s3("put_bucket_policy", Bucket=BUCKET, Policy=policy)
    else:
        for path in files_of(place).find(place.url):
            files_of(place).chmod(path, "public-read")
