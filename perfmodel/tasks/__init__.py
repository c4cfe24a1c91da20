"""Place a model's work, schedule it, and count its memory."""
