"""Bytes in and out of fsspec."""
