"""Puts weight loaders that are not `@plannable` on the plan, by watching what they do.

They get tensors that hold no values yet (deferred.py). The driver turns their copies into steps
of one streaming job, and reads or waits first wherever they could tell the difference.
`load_model` comes in through loaders.py, and an engine's plugin through plugins.py.
"""
