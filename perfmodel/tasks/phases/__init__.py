"""A job of several phases: a small graph of cases, each on a pool of the system's GPUs."""
