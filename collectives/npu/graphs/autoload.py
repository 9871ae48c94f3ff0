"""Imports `dynamo.py` when the program loads Dynamo. Loading that at once would take seconds."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_DYNAMO = "torch._dynamo"


def register_with_dynamo() -> None:
    if _DYNAMO in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Finder())


def _register() -> None:
    importlib.import_module("collectives.npu.graphs.dynamo")


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _DYNAMO or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        spec.loader = _Loader(name, str(spec.origin))
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _register()
