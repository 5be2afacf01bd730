"""What a run will do, or has done, told from the index alone."""
