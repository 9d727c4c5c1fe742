"""The actors, and the threads that carry out the scheduler's decisions."""
