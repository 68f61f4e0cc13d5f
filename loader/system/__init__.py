"""This process's machine: its devices, cores and memory, and what its launcher says."""
