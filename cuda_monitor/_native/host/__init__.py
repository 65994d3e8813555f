"""What runs on the program's own threads: the subscriber callback, scopes and the clock."""
