"""How training frameworks and serving engines behave."""
