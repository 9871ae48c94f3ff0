"""The lowest layer: settings, arrays, shared-memory segments, message encoding and `Work`."""
