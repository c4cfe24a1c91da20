"""Place a model's work, schedule it, and count its memory."""

import perfmodel.madmax  # noqa: F401 (a task may name its policy)
