"""
Unpickles files that another version of Python has saved.

A lambda, a nested function, and a class that the script defines are pickled as bytecode, which crashes other versions.
Here such a class is looked up by its name, and a function becomes a ``LostFunction``. All data is kept.
"""

import base64
import io
import json
import pickle
import sys
import zipfile
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import cloudpickle

INCOMPATIBLE_CODE_MESSAGE = "holds code from another version of Python, which cannot run here"


class LostFunction:
    """A placeholder for a function whose bytecode cannot run. It has that function's name."""

    __name__: str
    qualified_name: str

    def __call__(self, *args: object, **kwargs: object) -> None:
        raise ValueError(f"The file {INCOMPATIBLE_CODE_MESSAGE}. Define `{self.qualified_name}` in your script.")

    def __repr__(self) -> str:
        return f"<function {self.qualified_name}>"


class _MissingGlobal(LostFunction):
    """A placeholder for a global that only the other Python has, or for an instance of it. It discards its contents."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass

    def __getitem__(self, key: object) -> None:  # MappingProxyType accepts only a mapping
        raise KeyError(key)


class _Unpickler(pickle.Unpickler):
    """Overrides the functions by which cloudpickle rebuilds code. Each override takes the original as its first argument."""

    def __init__(self, pickled: bytes) -> None:
        super().__init__(io.BytesIO(pickled))
        self._script_classes: list[type] = []
        self._open_definitions: list[str] = []  # a stack of the classes and functions whose state is being read

    def find_class(self, module: str, name: str) -> Any:
        try:
            original = super().find_class(module, name)
        except (AttributeError, ImportError) as error:
            # A definition refers to internals that differ between versions, such as dataclasses._MISSING_TYPE.
            if not self._open_definitions:
                raise
            return self._make_placeholder(f"{module}.{name}", error)
        override = getattr(self, name, None) if module.startswith("cloudpickle") else None
        return partial(override, original) if override else original

    def _make_placeholder(self, qualified_name: str, error: Exception) -> type:
        open_definitions = self._open_definitions  # a closure over self could not be pickled

        def create_instance(cls: type, *args: object, **kwargs: object) -> object:
            if not open_definitions:  # pickle memoizes globals, and this instance would replace data
                raise error
            return object.__new__(cls)

        return type(qualified_name, (_MissingGlobal,), dict(__new__=create_instance, qualified_name=qualified_name))

    def _builtin_type(self, original: Callable, name: str) -> Callable:
        return (lambda *_: None) if name == "CodeType" else original(name)

    def _make_function(self, *_: object) -> LostFunction:
        self._open_definitions.append("<function>")
        return LostFunction()

    def _function_setstate(self, original: Callable, function: LostFunction, state: tuple[dict, dict]) -> None:
        self._open_definitions.pop()
        function.__name__ = state[1]["__name__"]
        function.qualified_name = state[1]["__qualname__"]

    def _make_skeleton_class(
        self, original: Callable, metaclass: type, name: str, bases: tuple, members: dict, *_: object
    ) -> type:
        self._open_definitions.append(name)
        script_class = self._find_script_class(members.get("__module__", ""), name)
        return original(metaclass, name, bases, members, None, None) if script_class is None else script_class

    def _make_skeleton_enum(
        self, original: Callable, bases: tuple, name: str, qualified_name: str, members: dict, module: str, *_: object
    ) -> type:
        self._open_definitions.append(name)
        script_class = self._find_script_class(module, name)
        return original(bases, name, qualified_name, members, module, None, None) if script_class is None else script_class

    def _class_setstate(self, original: Callable, target: type, state: object) -> None:
        self._open_definitions.pop()
        if target in self._script_classes:
            return
        original(target, state)
        if isinstance(vars(target).get("__repr__"), LostFunction):  # error messages print instances of this class
            delattr(target, "__repr__")

    def _find_script_class(self, module: str, name: str) -> type | None:
        script_class = getattr(sys.modules.get(module), name, None)
        if not isinstance(script_class, type):
            return None
        self._script_classes.append(script_class)
        return script_class


def is_from_other_python(archive: zipfile.ZipFile) -> bool:
    """Return whether another version of Python has saved the model. An unknown version counts as another."""
    if "system_info.txt" not in archive.namelist():
        return True
    return f"Python: {sys.version_info.major}.{sys.version_info.minor}." not in archive.read("system_info.txt").decode()


def loads(pickled: bytes) -> Any:
    return _Unpickler(pickled).load()


def load_code_attributes(archive: zipfile.ZipFile, skipped_names: Collection[str]) -> dict[str, Any]:
    """Return the attributes of a saved model that hold another Python's bytecode, except those in ``skipped_names``."""
    entries = json.loads(archive.read("data")) if is_from_other_python(archive) else {}
    attributes = {}
    for name, entry in entries.items():
        if name in skipped_names or not isinstance(entry, dict):
            continue
        pickled = base64.b64decode(entry.get(":serialized:", ""))
        if b"CodeType" not in pickled:
            continue
        try:
            attributes[name] = loads(pickled)
        except Exception as error:  # unpickling runs arbitrary code, so it can raise any exception
            raise ValueError(
                f"The model's `{name}` {INCOMPATIBLE_CODE_MESSAGE}, and unpickling it raised {error!r}. "
                f"Pass the complete value again: `custom_objects=dict({name}=...)`."
            ) from error
    return attributes


def contains_lost_function(value: object) -> bool:
    """Return whether ``value`` refers to a placeholder for code, at any depth."""
    pickled = cloudpickle.dumps(value)
    return any(placeholder.__name__.encode() in pickled for placeholder in (LostFunction, _MissingGlobal))
