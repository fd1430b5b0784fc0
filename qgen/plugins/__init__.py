"""qgen inside other libraries. Importing a plugin registers it."""
