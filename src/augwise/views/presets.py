"""Named policies."""

PRESETS = {
    "none": "",
    "standard": "crop(scale=0.2)+flip+jitter+gray+blur",
    # The papers' recipes. ArCL uses `concentration` on CIFAR and `moco-v2` on ImageNet.
    "simclr": "crop+flip+jitter(strength=1)+gray+blur",
    "moco-v2": "crop(scale=0.2)+flip+jitter+gray+blur",
    "concentration": "crop+flip+jitter+gray+blur(sigma=1,min_sigma=1)",
    "looc": "crop(scale=0.2)+flip+rotate+jitter+gray+blur",
    # Seen from above there is no upright, and colour is evidence.
    "satellite": "crop(scale=0.2)+flip+vflip+rotate(p=0.75)+jitter(strength=0.125)",
    # No upright either; stain, focus and sensor noise vary between slides.
    "microscopy": "crop(scale=0.3)+flip+vflip+rotate(p=0.75)+jitter(strength=0.25)+blur(p=0.3)+noise(std=0.04)",
    # H&E slides: no upright, and the stains vary between laboratories.
    "histology": "crop(scale=0.3)+flip+vflip+rotate(p=0.75)+stain+jitter(strength=0.125)+blur(p=0.3)",
    # Left and right differ, and findings are small: no flips and mild crops. Exposure varies.
    "xray": "crop(scale=0.4)+jitter(saturation=0,hue=0)+blur(sigma=1,p=0.3)+noise(std=0.04)",
}
