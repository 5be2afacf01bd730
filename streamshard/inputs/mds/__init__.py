"""Mosaic Streaming's MDS shards."""
