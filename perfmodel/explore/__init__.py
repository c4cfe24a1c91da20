"""Sweeps, searches and Pareto fronts."""
