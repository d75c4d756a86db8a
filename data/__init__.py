"""This package reads text and tasks, turns them into tokens, and draws batches from those."""
