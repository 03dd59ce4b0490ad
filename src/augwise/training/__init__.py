"""The loop, with its settings, optimisers, monitor and checkpoints."""
