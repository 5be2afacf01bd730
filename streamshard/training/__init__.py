"""The torch face of the library."""
