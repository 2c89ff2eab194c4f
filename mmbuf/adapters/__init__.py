"""One module for each framework. Each reaches its rows only through mmbuf's public interface."""
