"""The process's one use of CUPTI, which all recordings share."""
