"""Graph mode: captures the operators that a program calls on NPU tensors, and replays them."""
