"""Name the causes of a difference. Nothing here decides the verdict."""
