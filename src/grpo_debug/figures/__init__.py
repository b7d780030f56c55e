"""Tables and plots as plain data, and how they are drawn in a page and in a terminal. None of it needs torch."""
