"""asyncedge beside its peers. See docs/performance.md."""

import os

# Before any import: both report to their makers by default.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
