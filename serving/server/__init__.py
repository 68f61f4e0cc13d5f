"""The OpenAI-compatible server.

Every rank runs the model on its main thread (`engine`). Rank 0 also decides what runs
(`scheduler`), and answers HTTP on a second thread (`app`, `service`). `run` starts and ends it all.
"""
