from __future__ import annotations

from augwise.methods.looc import LooC, LooCSettings


class LooCPlus(LooC):
    """LooC whose spaces each have their own last stage. The encoder keeps them and concatenates their features."""

    class Settings(LooCSettings):
        def encoder_heads(self) -> tuple[str, ...]:
            return self.heads
