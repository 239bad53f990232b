"""Renames a private name, as a new release would: vLLM's own code goes on working, and warmpod's no longer finds it."""

import dis
import sys
from contextlib import ExitStack, contextmanager
from enum import Enum
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder
from types import FunctionType, MemberDescriptorType, ModuleType
from unittest.mock import patch

ABSENT = object()


def _called_by_warmpod():
    return sys._getframe(2).f_globals.get("__name__", "").startswith(("cluster.", "actors."))


class _OldName:
    """Stands in for the edits that the release would make to each of its own uses of the name."""

    def __init__(self, name, original):
        self._name, self._original = name, original

    def __get__(self, instance, owner):
        if _called_by_warmpod():
            raise AttributeError(f"'{owner.__name__}' has no attribute '{self._name}'")
        for name in (f"{self._name}_renamed", self._name):
            if name in getattr(instance, "__dict__", ()):
                return instance.__dict__[name]
        if self._original is ABSENT:
            raise AttributeError(self._name)
        bind = getattr(type(self._original), "__get__", None)
        return bind(self._original, instance, owner) if bind else self._original

    def __set__(self, instance, value):
        if _called_by_warmpod():
            return  # as for any name that is gone, this succeeds and changes nothing
        if hasattr(self._original, "__set__"):
            self._original.__set__(instance, value)
        else:
            instance.__dict__[f"{self._name}_renamed"] = value


def _without(annotations, name):
    """The field stays for msgspec and pydantic, which read a class's annotations late."""

    class Annotations(type(annotations)):
        def __contains__(self, key):
            return key != name and super().__contains__(key)

    return Annotations(annotations)


def _with_stores_renamed(code, name):
    instructions = bytearray(code.co_code)
    for each in dis.get_instructions(code):
        if (each.opname, each.argval) == ("STORE_ATTR", name):
            instructions[each.offset + 1] = len(code.co_names)
    return code.replace(co_code=bytes(instructions), co_names=(*code.co_names, f"{name}_renamed"))


def _family(owner):
    descendants = [member for child in owner.__subclasses__() for member in _family(child)]
    return [owner, *descendants]


def _rename_in_class(undo, owner, name):
    original = next((vars(each)[name] for each in owner.__mro__ if name in vars(each)), ABSENT)
    if issubclass(owner, Enum):
        undo.enter_context(patch.dict(owner._member_map_))
        undo.callback(type.__setattr__, owner, name, original)
        type.__setattr__(owner, name, _OldName(name, owner._member_map_.pop(name)))
        return
    if isinstance(original, MemberDescriptorType):  # its instances have slots, and no dict
        undo.enter_context(patch.object(owner, f"{name}_renamed", original, create=True))
    for each in dict.fromkeys([*owner.__mro__[1:-1], *_family(owner)]):
        if each.__module__.startswith("cluster."):
            continue
        if name in vars(each).get("__annotations__", ()):
            undo.callback(setattr, each, "__annotations__", each.__annotations__)
            each.__annotations__ = _without(each.__annotations__, name)
        for method in list(vars(each).values()):
            method = getattr(method, "__wrapped__", method)
            if isinstance(method, FunctionType) and name in method.__code__.co_names:
                undo.callback(setattr, method, "__code__", method.__code__)
                method.__code__ = _with_stores_renamed(method.__code__, name)
        # Other children of a parent keep the parent's attribute, so they need the alias as well.
        own = vars(each).get(name, ABSENT)
        stores = any(f"{name}_renamed" in getattr(_code(method), "co_names", ()) for method in vars(each).values())
        if each is owner or own is not ABSENT or (stores and owner not in each.__mro__):
            undo.callback(*((delattr, each, name) if own is ABSENT else (setattr, each, name, own)))
            setattr(each, name, _OldName(name, original if each is owner else own))


def _code(method):
    return getattr(getattr(method, "__wrapped__", method), "__code__", None)


def _rename_in_module(undo, module, name):
    usual = type(module)

    class Renamed(usual):
        def __getattribute__(self, attribute):
            if attribute == name and _called_by_warmpod():
                raise AttributeError(f"module '{self.__name__}' has no attribute '{name}'")
            return usual.__getattribute__(self, attribute)

        def __getattr__(self, attribute):
            if attribute == name:
                raise AttributeError(f"module '{self.__name__}' has no attribute '{name}'")
            return ModuleType.__getattribute__(self, attribute)

    if name in vars(module).get("__annotations__", ()):
        undo.enter_context(patch.dict(module.__annotations__))
        del module.__annotations__[name]
    undo.callback(setattr, module, "__class__", usual)
    module.__class__ = Renamed


def _rename(undo, module, owner, attribute):
    if owner:
        _rename_in_class(undo, getattr(module, owner), attribute)
    else:
        _rename_in_module(undo, module, attribute)


@contextmanager
def renamed(name):
    with ExitStack() as undo:
        _rename(undo, import_module(name.module), name.owner, name.attribute)
        yield


class AfterImport(MetaPathFinder):
    """Changes a module in a pod's processes, before anything can use it."""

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


def rename_on_import(names):
    """`names` holds (module, owner, attribute)."""

    def rename_all(module):
        for module_name, owner, attribute in dict.fromkeys(names):
            if module_name == module.__name__:
                _rename(ExitStack(), module, owner, attribute)

    for module_name in {module_name for module_name, _, _ in names}:
        sys.meta_path.insert(0, AfterImport(module_name, rename_all))
