"""`serve`: the layouts, pools and replicas that meet a load and its latency targets."""
