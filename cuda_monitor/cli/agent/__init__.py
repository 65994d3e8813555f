"""What runs inside each process that `cuda-monitor run` records, and what it shares with it."""
