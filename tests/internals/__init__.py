"""The only place where tests know the inside of the package, so that a change there is mended here alone."""
