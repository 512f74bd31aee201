"""The scan command: finding the numerical functions of files and packages, and judging each."""
