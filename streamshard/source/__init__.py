"""An opened dataset and its views."""
