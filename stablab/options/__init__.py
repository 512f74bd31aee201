"""What a command is asked: its options, and the studies that they describe."""
