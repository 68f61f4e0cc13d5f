"""What the steps of a load, the foreign loaders and a reload share."""
