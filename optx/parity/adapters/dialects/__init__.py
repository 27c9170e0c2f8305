"""How each library's torch optimizers state their settings and keep their state."""
