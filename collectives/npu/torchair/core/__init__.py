"""The stand-in for `torchair.core`."""
