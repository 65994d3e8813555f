"""The folder that `cuda-monitor run` puts on PYTHONPATH, to reach every Python process of a job.

Its modules run in interpreters that may not have this package, so they import none of it.
"""
