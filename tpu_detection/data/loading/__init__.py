"""From records to augmented, padded batches."""
