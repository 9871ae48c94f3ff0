"""Makes the stand-ins for Ascend's modules importable, for a program that opts in.

With `HIXL_NPU` set, `hixl_npu.pth` calls `install` when Python starts. So this module imports
nothing from hixl until the program imports a stand-in.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# The name that programs import, and the package that stands in for it, with its submodules.
STAND_INS = {
    "mooncake": "kvpool.mooncake",
    "torch_npu": "collectives.npu.torch_npu",
    "torchair": "collectives.npu.torchair",
    "acl": "collectives.npu.acl",
}


class StandInFinder:
    """An import hook that gives a stand-in's module a second name. Both names are one module."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        for stand_in, package in STAND_INS.items():
            if name == stand_in:
                others = (finder for finder in sys.meta_path if finder is not self)
                is_installed = any(finder.find_spec(name, path) for finder in others)
                return None if is_installed else self._spec(name)
            if name.startswith((f"{stand_in}.", f"{package}.")) and _is_loaded(stand_in):
                if PathFinder.find_spec(name, path) is None:
                    from collectives.npu.coverage import explain

                    raise ModuleNotFoundError(explain(name.replace(package, stand_in)))
                return None if name.startswith(package) else self._spec(name)
        return None

    def find_distributions(self, context: Any) -> list[Any]:
        """Some libraries ask `importlib.metadata` whether torch_npu is installed."""
        if context.name not in ("torch_npu", "torch-npu") or not self.find_spec("torch_npu"):
            return []
        from collectives.npu.metadata import TorchNpuDistribution

        return [TorchNpuDistribution()]

    def create_module(self, spec: ModuleSpec) -> None:
        """Let Python create an empty module, which `exec_module` then replaces."""

    def exec_module(self, module: ModuleType) -> None:
        from collectives.npu.coverage import announce

        announce()
        top, dot, rest = module.__name__.partition(".")
        sys.modules[module.__name__] = importlib.import_module(STAND_INS[top] + dot + rest)

    def _spec(self, name: str) -> ModuleSpec:
        return ModuleSpec(name, self)  # type: ignore[arg-type]


_finder = StandInFinder()


def _is_loaded(stand_in: str) -> bool:
    return getattr(sys.modules.get(stand_in), "__name__", None) == STAND_INS[stand_in]


def install() -> None:
    # It comes first, or Python would find a stand-in's submodule by its path and load it twice.
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


def load_device() -> None:
    """`import torch` calls this. Like the real torch_npu, the stand-in is loaded with PyTorch."""
    if _finder in sys.meta_path and _finder.find_spec("torch_npu"):
        importlib.import_module("torch_npu")
