"""What Stable-Baselines3's buffer and CleanRL's copy of it share. It imports neither framework."""
