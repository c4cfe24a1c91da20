"""A recommender's sparse tables: their ids, their plan, and their lookups."""
