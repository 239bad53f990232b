"""What warmpod knows of EC2, and what the head of a fleet there asks of it."""
