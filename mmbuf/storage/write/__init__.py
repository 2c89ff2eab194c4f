"""Checking rows, appending them, and making them durable."""
