"""Where the real clients are installed, and what keeps them on loopback."""

import os
from pathlib import Path

BIN = Path(__file__).parents[2] / ".venv-clients" / "bin"


def variables(scratch):
    return os.environ | {
        "AREAL_CACHE_DIR": str(scratch / "areal"),
        "GLOO_SOCKET_IFNAME": "lo",
        # guidellm signals its end before it queues the last result, which it loses if a poll times out in between.
        # A poll must also end well within the 5 s after which guidellm kills its workers.
        "GUIDELLM__MP_POLL_INTERVAL": "1",
        "HF_DATASETS_CACHE": str(scratch / "datasets"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "1",
        "NO_PROXY": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
        "no_proxy": "127.0.0.1",
    }
