"""Makes every Python process take the native core from $CHECKED_CORE, a folder."""

import os
import sys
from importlib.machinery import PathFinder


class CheckedCore:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "hixl._native":
            return None
        if spec := PathFinder.find_spec(name, [os.environ["CHECKED_CORE"]]):
            return spec
        raise ImportError("$CHECKED_CORE holds no native core")


sys.meta_path.insert(0, CheckedCore)
