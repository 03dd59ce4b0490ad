"""Find what a model of your own is blind to: python examples/diagnose_own_model.py [DATA]"""

import sys

from torch import nn

import augwise


class ColourBlind(nn.Module):
    """Your model goes here: floats 0..1 [N,C,H,W] to features. This one sees only a small gray thumbnail."""

    def forward(self, images):
        gray = (images * images.new_tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(dim=1)
        return nn.functional.adaptive_avg_pool2d(gray, 8).flatten(1)


if __name__ == "__main__":
    result = augwise.diagnose(ColourBlind(), (sys.argv[1:] or ["shapes"])[0], size=32, sample=300, quiet=True)
    for finding in result.findings:
        print(f"{finding.topic}: {finding.text}")
