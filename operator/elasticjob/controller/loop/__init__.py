"""What a job's loop is made of wherever it runs: in the operator, or in a rehearsal."""
