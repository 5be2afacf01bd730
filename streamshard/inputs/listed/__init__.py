"""Tables of paths: each row names files, whose content is stored with it."""
