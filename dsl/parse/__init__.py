"""The DSL and YAML, to syntax."""
