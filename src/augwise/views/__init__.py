"""Policies, the plans they sample, and the two renderers that turn plans into views."""
