"""What to change in a job, and why it may have run slower than predicted."""
