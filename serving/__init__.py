"""Generation, the HTTP server and the vLLM plugin."""

if __name__ != "shardload.serving":  # In a clone, that would make a second copy of every class.
    raise ImportError("import shardload.serving, not serving")
