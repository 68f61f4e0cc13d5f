"""The plugin for vLLM."""
