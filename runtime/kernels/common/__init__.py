"""What the families share: the device code that reads a tile of an operand, and its description."""
