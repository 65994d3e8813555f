"""Tables for people and other tools: Arrow, pandas, CSV and the HTML report."""
