"""Cost models price operations."""
