"""Generation, the HTTP server and the vLLM plugin."""
