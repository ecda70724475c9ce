"""Importing ByzFL's aggregators without the rest of it, which needs torchvision."""

import importlib
import importlib.util
import sys
import types


def byzfl():
    if "byzfl" not in sys.modules:
        package = types.ModuleType("byzfl")
        package.__path__ = list(importlib.util.find_spec("byzfl").submodule_search_locations)
        sys.modules["byzfl"] = package
    return importlib.import_module("byzfl.aggregators")
