"""Sizes inside a conversion, made small so that a few samples take the paths of a large input."""

from streamshard.inputs import options, splitting
from streamshard.writing.assembly import count_readers


def readers_of_tasks(folder, workers):
    """For each task of a folder's conversion, how many of the workers would share it. Nothing is converted."""
    inputs = splitting.of_files([folder], None, options.Options(), None, f"{folder}-converted")
    return count_readers([task.size for task in inputs.tasks], workers, inputs.segment_bytes)


def start_workers_afresh(monkeypatch):
    """Has a conversion start its workers as on macOS and Windows."""
    monkeypatch.setattr("streamshard.writing.engines.local._forks", lambda: False)


def split_into_small_tasks(monkeypatch, chunk_bytes):
    """Makes an input of some kilobytes into many tasks."""
    monkeypatch.setattr("streamshard.inputs.splitting.CHUNK_BYTES", chunk_bytes)


def convert_in_small_segments(monkeypatch, chunk_bytes):
    """Makes small tasks, whose work is saved every few chunks and is worth sharing among workers."""
    split_into_small_tasks(monkeypatch, chunk_bytes)
    defaults = [chunk_bytes if one == options.CHUNK_BYTES else one for one in options.Options.__init__.__defaults__]
    monkeypatch.setattr(options.Options.__init__, "__defaults__", tuple(defaults))
    monkeypatch.setattr("streamshard.writing.segments.CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr("streamshard.writing.assembly._WORTH_SHARING", 1)


def tokenize_each_text_alone(monkeypatch):
    monkeypatch.setattr("streamshard.writing.tokenize._BATCH_BYTES", 4)


def check_little_of_fastokens(monkeypatch):
    """Has the reference tokenizer check no larger share of a small input than of a large one."""
    monkeypatch.setattr("streamshard.writing.encoders._CHECKED_CHARACTERS", 16)


def hold_added_values_in_small_pieces(monkeypatch):
    """Has `add_fields` hold a small table as it would one beyond 256 MiB."""
    monkeypatch.setattr("streamshard.curating.given._CHUNK_BYTES", 1)
    monkeypatch.setattr("streamshard.writing.shards.CHUNK_SIZE", 100)


def save_computed_values_at_once(monkeypatch):
    """Has `add_fields` save its progress after every call of the function."""
    monkeypatch.setattr("streamshard.curating.checkpoints._SECONDS", 0)
