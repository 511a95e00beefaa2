"""What the operator itself costs, as jobs grow in size and in number."""
