"""Running copies into a destination, on any device."""
