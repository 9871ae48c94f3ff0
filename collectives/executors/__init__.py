"""Running one rank's part of a plan, over shared memory, ZeroMQ or both."""
