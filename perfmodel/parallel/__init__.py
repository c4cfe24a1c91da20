"""Which rank holds what, and who talks to whom."""
