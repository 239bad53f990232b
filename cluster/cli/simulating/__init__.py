"""The work of `warmpod simulate`, which is imported only when the command runs."""
