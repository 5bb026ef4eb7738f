"""Sources of data, its division among clients, and its batches."""
