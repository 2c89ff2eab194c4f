"""Reading rows, episodes and priorities."""
