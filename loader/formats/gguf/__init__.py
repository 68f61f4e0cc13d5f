"""GGUF, llama.cpp's format, read as the model of transformers that it stands for."""
