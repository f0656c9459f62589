"""Imports the libraries that change a process on import, and puts back what they changed."""

import importlib
import random
import sys

_hook = sys.excepthook
importlib.import_module("ray")
sys.excepthook = _hook

_state = random.getstate()
importlib.import_module("rich.style")
random.setstate(_state)
