"""How any step of the pass says no."""

from __future__ import annotations

from torch.fx import Node


class Decline(Exception):
    """This cannot be fused, or followed further. Both texts are clauses that a user can read."""

    def __init__(self, reason: str, advice: str | None = None, obstacle: Node | None = None) -> None:
        super().__init__(reason)
        self.reason, self.advice, self.obstacle = reason, advice, obstacle
