"""Running, calibrating and judging whole models."""
