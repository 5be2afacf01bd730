"""One module for each training framework. Each needs its framework only when it is imported."""
