"""What every other room is made of: lazy tensors, the checkpoint, element types and errors."""
