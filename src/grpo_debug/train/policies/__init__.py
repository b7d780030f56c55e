"""Networks, and the two ways of running one: packed, which is fast, and plain, which suits any architecture."""
