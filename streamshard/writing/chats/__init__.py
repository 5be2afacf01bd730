"""Turning conversations into tokens and a loss mask, with a chat template."""
