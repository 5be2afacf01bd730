"""Loaders as the scenarios use them."""

import itertools

import streamshard as ss


def unchanged(batch):
    return batch


def make_loader(source, state=None, workers=0, persistent=False, **options):
    """A Loader starts workers only if they have something to run, so it is given a transform with them."""
    dataset = ss.Dataset(source, with_ids=True, transform=unchanged if workers else None, **options)
    loader = ss.Loader(dataset, num_workers=workers, persistent_workers=persistent)
    if state:
        loader.load_state_dict(state)
    return loader


def make_ranks(source, world_size, state=None, **options):
    return [make_loader(source, state, rank=rank, world_size=world_size, **options) for rank in range(world_size)]


def take(loader, steps=None):
    """The ids of each of the next batches, or of the rest of the epoch."""
    return [batch["_id"].tolist() for batch in itertools.islice(loader, steps)]


def samples(*runs):
    """The ids in some lists of batches, sorted, without filler."""
    return sorted(sample for batches in runs for ids in batches for sample in ids if sample >= 0)
