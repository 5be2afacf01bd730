"""Counting quotes, which finds a large CSV file's cuts, gives the same records as parsing does."""

import random

from streamshard.inputs.csv import records

PARTS = ['"', '"a"', '""', ",", ",", "\n", "\n", "\r\n", "\r", "a", " ", '"a\nb",']


def test_records_end_alike_with_and_without_their_cells():
    draw = random.Random(0)
    for _ in range(1000):
        text = "".join(draw.choices(PARTS, k=draw.randint(1, 12))).encode()
        size = draw.randint(1, 20)
        pieces = [text[start : start + size] for start in range(0, len(text), size)]
        dialect = records.Dialect(",", padded=draw.random() < 0.5)
        parsed, counted = (
            [(block.stop, block.lines.tolist()) for block in records.blocks(pieces, dialect, "file", need_cells=cells)]
            for cells in (True, False)
        )
        assert counted == parsed, text
