"""One module for each framework. Each uses only the public interface of mmbuf."""
