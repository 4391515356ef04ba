"""The scheduler's one adapter to Optuna and its private names."""
