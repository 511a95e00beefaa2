"""What all of the operator's rules share: their input, their output, and the record of a job's rounds and its end."""
