"""What train.py is made of: the optimizer, the processes, the run folder and tracking."""
