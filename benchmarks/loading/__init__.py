"""Load time beside other loaders."""
