"""Looking at a dataset or a planned run: what `info`, `cat`, `plan`, `cursor`, `find`, `verify` and `export` do."""
