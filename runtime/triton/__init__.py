"""The Triton backend. `device/` holds the skeleton; a scheme's functions reach it as constexpr arguments."""
