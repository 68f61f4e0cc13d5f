"""Files that are read where they lie, by ranges: in buckets, on web servers and on the Hub."""
