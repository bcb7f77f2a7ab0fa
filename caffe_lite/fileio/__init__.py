"""File access: bounded reads, atomic writes, backups, and readers of .mat and pickle files."""
