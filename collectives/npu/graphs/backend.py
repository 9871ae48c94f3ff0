"""Registers the backend "npugraph_ex" when the program loads Dynamo, which takes seconds."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from collectives.npu.graphs.compiled import npugraph_ex

_REGISTRY = "torch._dynamo.backends.registry"


def register_backend() -> None:
    if _REGISTRY in sys.modules:
        _register_in(sys.modules[_REGISTRY])
    else:
        sys.meta_path.insert(0, _RegistryFinder())


def _register_in(registry: ModuleType) -> None:
    registry.register_backend(npugraph_ex, name="npugraph_ex")


class _RegistryFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _REGISTRY or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        spec.loader = _RegistryLoader(name, str(spec.origin))
        return spec


class _RegistryLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _register_in(module)
