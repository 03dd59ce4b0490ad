"""From an image file to a label, with a classifier that augwise exported. It needs neither augwise nor torch.

pip install onnxruntime pillow
python classify.py classifier.onnx photograph.jpg
"""

import io
import json
import os
import sys

# ONNX Runtime sends usage data to Microsoft, unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from PIL import Image, ImageCms, ImageOps

model, file = sys.argv[1:]
session = onnxruntime.InferenceSession(model)
metadata = session.get_modelmeta().custom_metadata_map
classes = json.loads(metadata["classes"])
channel_order = json.loads(metadata["augwise"])["channel_order"]

image = ImageOps.exif_transpose(Image.open(file))
profile = image.info.get("icc_profile")
if profile and image.mode == "RGB":
    image = ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"))
pixels = np.atleast_3d(image.convert("L" if channel_order == "gray" else "RGB"))
if channel_order == "BGR":
    pixels = pixels[..., ::-1]

label, probabilities, unfamiliar = session.run(["label", "probabilities", "unfamiliar"], {"pixels": pixels[None]})
answer = {"label": classes[label[0]], "probabilities": probabilities[0].tolist(), "unfamiliar": bool(unfamiliar[0])}
print(json.dumps(answer))
