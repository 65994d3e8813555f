"""The flight recorder: recent records, and the dumps and reports that are made of them."""
