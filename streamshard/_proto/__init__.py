"""Code generated from proto/ by tools/proto."""
