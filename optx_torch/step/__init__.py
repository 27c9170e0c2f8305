"""Take one step: sort parameters into buckets, and run each bucket's quickest path."""
