"""A token's role: free or pinned. Noise never touches a pinned token, and nothing is inserted into a closed gap."""

FREE = 0  # may be corrupted; the gap after it is open
OPEN = 1  # pinned, with an open gap
CLOSED = 2  # pinned, with a closed gap
