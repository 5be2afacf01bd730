"""What a Source or a Dataset knows, and shows to no user."""

import streamshard as ss


def bytes_that_the_order_counts(url):
    return ss.open(url).manifest.raw_bytes


def as_it_was_with(shards, url):
    """The dataset before later appends, when it had so many shards."""
    return ss.open(url).version((shards,))
