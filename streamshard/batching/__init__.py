"""Columns of samples in memory, and the padded or packed arrays that are made from them."""
