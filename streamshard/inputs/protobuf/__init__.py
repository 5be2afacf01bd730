"""Protobuf messages, with a schema or without."""
