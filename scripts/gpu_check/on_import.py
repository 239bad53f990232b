"""Changes a module as soon as it is imported, so that a process that never needs it does not load it."""

import sys
from importlib.machinery import PathFinder, SourceFileLoader


class _Changing(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        for change in _changes[module.__name__]:
            change(module)


class _Finder:
    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name in _changes else None
        if spec:
            spec.loader = _Changing(name, spec.origin)
        return spec


def after_import(name):
    """Decorates a function that takes the module."""

    def register(change):
        _changes.setdefault(name, []).append(change)
        return change

    return register


_changes = {}
sys.meta_path.insert(0, _Finder())
