"""Speed, memory and correctness on a GPU."""
