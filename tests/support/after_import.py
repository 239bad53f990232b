"""Changes a module in a pod's processes, before anything can use it."""

from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder


class AfterImport(MetaPathFinder):
    def __init__(self, module_name, change):
        self._module_name, self._change = module_name, change

    def find_spec(self, fullname, path, target=None):
        spec = PathFinder.find_spec(fullname, path) if fullname == self._module_name else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_change(module):
                execute(module)
                self._change(module)

            spec.loader.exec_module = execute_and_change
        return spec
