"""Build-time code: find CUPTI's headers, parse them, render the templates, compile."""
