"""Requests played one by one through an engine's scheduler: rates, tails and separate pools."""
