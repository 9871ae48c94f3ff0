"""The stand-in for `torchair.configs`."""
