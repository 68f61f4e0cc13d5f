"""Any causal or image-text model of transformers: its own code, with our layers.

config.py chooses the class, building.py builds it without weights, and splitting.py decides what
becomes of each weight. Nothing here knows an architecture by name.
"""

from shardload.parallel.models.general.building import build, build_configured
from shardload.parallel.models.general.config import offered_classes, type_behind

__all__ = ["build", "build_configured", "offered_classes", "type_behind"]
