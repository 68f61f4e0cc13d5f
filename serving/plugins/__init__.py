"""What the plugins of vLLM and SGLang do alike before an engine loads. It imports no torch."""
