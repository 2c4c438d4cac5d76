"""Between a caller and the engine thread: checks queries, submits them and turns outputs into replies."""
