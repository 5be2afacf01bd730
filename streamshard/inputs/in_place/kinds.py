"""The ways in which values lie in input files, by the names that blocks give them."""

from streamshard.inputs.in_place import arrow, contents, parquet, tokens

KINDS = {kind.name: kind for kind in (contents.KIND, tokens.KIND, parquet.KIND, arrow.KIND)}
