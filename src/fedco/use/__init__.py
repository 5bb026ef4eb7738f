"""A finished run's model, for prediction and export."""
