"""The transforms that change an example on the host, between reading it and padding it into a batch."""
