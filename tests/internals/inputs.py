"""What the tests of the input formats need from inside the package: mostly smaller sizes, so that small files do."""

import contextlib
import functools
from unittest import mock

from streamshard.inputs.files.named import Finder
from streamshard.inputs.files.patterns import expand
from streamshard.inputs.lines import pieces
from streamshard.inputs.options import Options

_SIZES = {
    "line_bytes": "lines.MAX_LINE_BYTES",
    "csv_row_bytes": "csv.records.MAX_RECORD_BYTES",
    "json_record_bytes": "json.document.MAX_RECORD_BYTES",
    "json_record_values": "json.tables.MAX_VALUES",
    "json_survey_read_bytes": "json.wrapper._PIECE_BYTES",
    "decoded_table_bytes": "arrow_tables.MAX_DECODED_BYTES",
    "npy_gap_bytes": "numpy.arrays._NEAR_BYTES",
    "npy_read_bytes": "numpy.arrays._BLOCK_BYTES",
    "tar_survey_bytes": "webdataset._SURVEYED_BYTES",
    "tfrecord_read_bytes": "tfrecord.reader._READ_BYTES",
    "tfrecord_survey_bytes": "tfrecord.reader.SURVEY_BYTES",
    "document_tokens": "tokens.reader.MAX_TOKENS",
    "token_look_ahead": "tokens.reader._LOOK_AHEAD",
    "token_index_entries": "tokens.indexes.ENTRIES_AT_ONCE",
}


def shrink(monkeypatch, **sizes):
    """Lowers some of the formats' limits and buffer sizes until the test ends."""
    for name, size in sizes.items():
        monkeypatch.setattr(f"streamshard.inputs.{_SIZES[name]}", size)


@contextlib.contextmanager
def cutting(slice_bytes=None, chunk_bytes=None):
    """Has conversions cut files into slices, and read those in chunks, of about these sizes."""
    with contextlib.ExitStack() as stack:
        if slice_bytes:
            stack.enter_context(mock.patch("streamshard.inputs.splitting.SLICE_BYTES", slice_bytes))
        if chunk_bytes:
            with_small_chunks = functools.partialmethod(Options.__init__, chunk_bytes=chunk_bytes)
            stack.enter_context(mock.patch.object(Options, "__init__", with_small_chunks))
            stack.enter_context(mock.patch("streamshard.writing.segments.CHUNK_BYTES", chunk_bytes))
        yield


def read_text_in_pieces(monkeypatch, size):
    """Cuts text every `size` bytes, even at the start of a file, which small chunks leave whole."""

    def small_pieces(*arguments):
        for piece in pieces(*arguments):
            yield from (piece[start : start + size] for start in range(0, len(piece), size))

    monkeypatch.setattr("streamshard.inputs.lines.pieces", small_pieces)


def forbid_the_slow_json_parser(monkeypatch):
    monkeypatch.delattr("streamshard.inputs.json.tables._parse_with_python")


def names_in_braces(pattern):
    """The names that a pattern stands for, without a file for each."""
    return expand(pattern)


def where_a_row_leads(table, root, path, storage_options):
    """The URL that a row's path would be fetched from, and the options that would go there. No server is asked."""
    return Finder(table, root, storage_options).locate(path)
