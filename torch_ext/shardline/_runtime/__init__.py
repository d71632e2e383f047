"""Creates the C++ engine and ends it."""
