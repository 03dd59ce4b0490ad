"""Probes of a frozen encoder. They return typed results and print nothing."""
