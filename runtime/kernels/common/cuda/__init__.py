"""The shared headers, and the C++ that describes an operand to them."""
