"""An analytical performance simulator for distributed machine learning."""
