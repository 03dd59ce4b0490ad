"""An encoder, a classifier or a detector in forms that need no augwise: a folder for timm, and an ONNX file."""

import os

# ONNX Runtime's official builds send usage data to Microsoft, unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
