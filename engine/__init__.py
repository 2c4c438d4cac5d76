"""The inference engine and its server. Internal: the public names live in `toolkit`."""
