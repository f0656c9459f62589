import os
from importlib.util import find_spec

from huggingface_hub import constants

collect_ignore = [] if find_spec("trl") else ["trl"]  # `make test-trl` runs those

# TRL reports each trainer that is built, in this process or in a script that a test starts.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
constants.HF_HUB_DISABLE_TELEMETRY = True
