"""For the tests of tars and folders: converting to a given place, and damaging a file for the fuzzers."""

import streamshard as ss

_HARM = [(4, b"\xff" * 4), (4, bytes(4)), (3, b""), (10**9, b"")]


def converted(inputs, url, **options):
    """The samples that the inputs give."""
    ss.convert(inputs, url, **{"workers": 0, "overwrite": not options.get("append"), **options})
    return list(ss.open(url))


def damaged(content, rng):
    data = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        at = rng.randrange(len(data) or 1)
        width, fill = rng.choice([(1, rng.randbytes(1))] * 5 + _HARM)
        data[at : at + width] = fill
    return bytes(data)
