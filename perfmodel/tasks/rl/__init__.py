"""Reinforcement learning on a language model: generate, score, and update, as a graph of phases."""
