"""Sources of rows other than CUPTI's own records."""
