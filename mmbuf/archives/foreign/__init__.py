"""Other people's formats, a module for each."""
