"""The ways in which values lie in input files, by the names that blocks give them."""

from streamshard.inputs.in_place import contents

KINDS = {kind.name: kind for kind in (contents.KIND,)}
