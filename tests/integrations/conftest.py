import os
from importlib.util import find_spec

from huggingface_hub import constants

collect_ignore = [name for name in ("trl", "verl") if not find_spec(name)]  # `make test-clients` runs those

# TRL reports each trainer that is built, in this process or in a script that a test starts.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
constants.HF_HUB_DISABLE_TELEMETRY = True
