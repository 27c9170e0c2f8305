"""What a step needs where parameters are spread over several processes."""
