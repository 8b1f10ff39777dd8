"""Speed and memory, as ratios within one run. Everything stays on loopback and ends by itself."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
