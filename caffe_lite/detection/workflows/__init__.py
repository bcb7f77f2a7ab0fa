"""What the detector commands do, from their input files to the written results."""
