"""How any step of the pass says no."""


class Decline(Exception):
    """This cannot be fused, or followed further. The message gives the reason, as a clause that a user can read."""
