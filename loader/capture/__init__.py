"""Getting copies from other people's weight loaders, and from their tensors."""
