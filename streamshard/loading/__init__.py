"""Planning a run, and bringing its samples into memory ahead of need."""
