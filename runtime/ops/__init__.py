"""The ops: their arguments' checks, their plans, and their declarations for graphs."""
