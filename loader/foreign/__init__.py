"""Loading for `weight_loader`s that are not `@plannable`.

They may read a parameter back, write it twice or keep what they get, so nothing is deferred:
they are fed real tensors (feed.py), and what they write is recorded (recorder.py).
"""
