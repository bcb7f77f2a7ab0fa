"""Box drawing, contact sheets and the HTML report."""
