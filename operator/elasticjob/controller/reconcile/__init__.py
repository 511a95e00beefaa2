"""Each job's loop in the operator's process: it observes, asks the rules, writes the status and acts."""
