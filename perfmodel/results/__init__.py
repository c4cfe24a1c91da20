"""One result for every kind of task, built from its weighted steps."""
