"""Small tensors in place of large ones, and the proof that both sides treat them alike."""
