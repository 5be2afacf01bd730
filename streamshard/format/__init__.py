"""The stored format: bytes to Arrow and back."""
