"""Where Linux and the libraries beneath hixl do not behave as one would first assume."""
