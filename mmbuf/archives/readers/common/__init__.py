"""What the readers share. A reader only describes where the rows are; `source.py` reads them."""
