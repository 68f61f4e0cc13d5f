"""Settings that some architectures need beyond shrunk sizes, since their sizes depend on others."""

_HINTS = {}


def hints(model_type):
    return next((hint for names, hint in _HINTS.items() if model_type in names.split()), {})
