"""Stored samples, one at a time or as an epoch of numpy batches."""
