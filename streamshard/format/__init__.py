"""The stored format: bytes to Arrow and back, with no I/O."""
