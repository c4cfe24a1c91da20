"""The search for an RL job: colocated or separate, the split, and both layouts."""
