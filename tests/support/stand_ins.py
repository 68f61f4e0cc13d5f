"""Packages that an engine imports, but that loading does not run."""

import importlib.abc
import importlib.machinery
import sys
from unittest import mock


def stand_in_for(*packages):
    import transformers.utils

    transformers.utils.is_torchvision_available()  # It remembers that there is none.
    sys.meta_path.append(_StandIns(packages))


class _StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self._packages = packages

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in self._packages:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(__name__=spec.name, __spec__=spec, __path__=[])

    def exec_module(self, module):
        pass
