"""Leaving the large fields in the input files: noting their places while converting, and making samples of them."""
