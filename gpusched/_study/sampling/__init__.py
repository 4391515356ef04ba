"""What samplers need so that parallel trials repeat no point, and a seeded search repeats."""
