"""What the rest builds on: arrays, 16-bit floats, objects, limits and the operating system."""
