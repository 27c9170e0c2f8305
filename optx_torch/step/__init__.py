"""One optimizer step, on buckets of parameters that are updated alike."""
