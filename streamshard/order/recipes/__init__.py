"""The order of a recipe: each source is an endless supply of samples, from which a run takes round by round.

- pass: all of a source's samples once, shuffled.
- supply: a source's passes end to end. It depends on no weight and no other source.
- period: steps with one layout and one share for each source.
- round: steps of a period that are planned together.
- slot: one row of one step, which one source fills.
- deck: a round's slots from one pass, which are shuffled together.
- leftover: what an edit left unseen of the open decks, or of a round of pools. It goes in front of the supply.
- insertion: samples that were appended in mid-run, which go in front of the supply once.
- front: a leftover, an insertion or any other supply that an edit puts before the passes.
- origin: the start of the run, or its last edit.

A source's rows in a round are its running share less what it has given, so rounding never drifts, and seeking only adds
up counts. Each rank shuffles or packs a contiguous range of a deck alone. So an edit can drop one source and still tell
what is unseen of the others. Under a budget or bucketing, a round is instead a small epoch, which an edit lets finish.
Only an append to a source that repeats in it ends it at once, as `ending.py` describes.

`set_weights` is an edit too. Leftovers nest, so the next round lasts only for a few more calls at the same pace, and
later ones double.
"""
