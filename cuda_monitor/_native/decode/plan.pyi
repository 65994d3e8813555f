READS: dict[str, int]
