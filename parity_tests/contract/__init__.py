"""Both frameworks, against each other and against outside oracles."""
