"""Searches: the best layout for a job, and the best deployment for a load."""
