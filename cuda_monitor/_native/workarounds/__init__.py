"""Native remedies for the faults that `cupti.quirks` lists. `entry` is the way in."""
