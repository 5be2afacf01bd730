"""Samples and raw files to a published dataset."""
