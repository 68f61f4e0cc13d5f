"""From the headers of files to a `Checkpoint`."""
