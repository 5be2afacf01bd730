"""Raw formats, one a file, each read as chunks of Arrow. `registry` lists them and `interface` says what they share."""
