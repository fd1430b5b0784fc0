"""Conversions in C++, with vector instructions and on the threads of torch."""
