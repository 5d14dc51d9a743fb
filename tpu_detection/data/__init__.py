"""From labelled files to padded batches, on the host."""
