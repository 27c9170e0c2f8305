"""Read and write files: recipes, configs and pictures."""
