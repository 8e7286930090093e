"""Terminal tables, HTML pages and their figures."""
