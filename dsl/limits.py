"""How large a spec may be. Each limit keeps the work on a runaway spec short."""

CHARACTERS = 1 << 20
"""In one file, with YAML aliases written out."""
NESTING = 100
"""Operations within operations, with rules and parameters written out."""
ANCESTRY = 32
"""Schemes that extend schemes, rules that use rules, and YAML collections within collections."""
NAME_LENGTH = 64
TERMS = 20_000
"""Names, numbers and operations in one scheme, with rules and parameters written out."""
TRIALS = 256
"""Combinations of the candidates of a scheme's choices."""
TURNS = 1024
"""Of one repeat or range."""
ALL_TURNS = 1 << 16
"""The product of those of a scheme, and of its combinations."""
UNROLLED = 50_000
"""Operations in one scheme, with every candidate written out."""
ARCHITECTURES = 16
EXTENT = 1 << 20
"""Rows or columns of a group or block."""
TABLE_ENTRIES = 256
RECORD_SPAN = 4096
RECORD_BYTES = 1 << 16
PLACEMENT = 500_000
"""Terms of a record's `at=` expressions, times the values that each places."""
