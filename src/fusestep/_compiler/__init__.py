"""Turns a rule into graphs: `frontend` traces it, `passes` add what a step needs, and `ir` defines the result."""
