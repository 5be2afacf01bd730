"""Looking at a dataset or a planned run: what `info`, `cat`, `plan`, `verify` and `export` do."""
