"""An encoder, a classifier or a detector in forms that need no augwise: a folder for timm, and an ONNX file."""
