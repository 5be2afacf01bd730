"""The order of a recipe: each source an endless tape, and a run that takes from them round by round.

A source's rows in a round are its running share less what it has given, so rounding never drifts, and seeking only adds
up counts. Each rank shuffles or packs a contiguous range of a deck alone. So an edit can drop one source and still tell
what is unseen of the others. Under a budget or bucketing, a round is instead a small epoch, which an edit lets finish.

`set_weights` is an edit too. Leftovers nest, so the next round is about as short as the time between two calls, and
later ones double.
"""
