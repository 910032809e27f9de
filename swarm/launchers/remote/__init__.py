"""What runs on the other machine. Except for `tether`, it needs only the standard library: nothing is installed yet."""
