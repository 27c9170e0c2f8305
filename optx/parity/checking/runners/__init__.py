"""Step each side on given gradients, in float64 on the CPU."""
