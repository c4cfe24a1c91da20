"""Figures of results and of tables, one to a module, and the parts that they share."""
