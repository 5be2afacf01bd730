"""The views, one a file. Each is a rule that turns portions of stored datasets into other portions."""
