"""An audit on the terminal, as a plot, and in words that the HTML page shares."""
