"""Which sample goes in which batch: pure functions of the index, the seed, the epoch and the settings."""
