"""Making the ranks agree, and noticing one that is gone."""
