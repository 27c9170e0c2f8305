"""Models, optimizers and runs that several tests share."""
