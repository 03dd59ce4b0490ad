"""Backbones, heads, and the Encoder that users take away."""
