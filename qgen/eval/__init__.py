"""Measuring what a scheme does to a model's weights and predictions."""
