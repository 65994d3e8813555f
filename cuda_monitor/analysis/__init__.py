"""Pure functions of a trace's tables. Each answer is a plain structured array."""
