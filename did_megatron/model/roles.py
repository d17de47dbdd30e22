"""What a token is to the diffusion. A pinned token is never deleted, and nothing is inserted into a closed gap."""

FREE = 0  # may be deleted; the gap after it is open
OPEN = 1  # pinned, with an open gap
CLOSED = 2  # pinned, with a closed gap
