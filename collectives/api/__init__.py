"""The communicator and its operations, as programs call them."""
