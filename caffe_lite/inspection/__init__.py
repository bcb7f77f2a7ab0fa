"""Net inspection: shapes and costs, weight matching, blob statistics, diagrams and timing."""
