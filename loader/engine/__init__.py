"""The native engine's caller: its job, its tables and what it finds. It needs no torch."""
