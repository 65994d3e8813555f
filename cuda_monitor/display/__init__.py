"""Text, HTML and plots."""
