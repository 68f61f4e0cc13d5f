"""All that knows one project by name."""
