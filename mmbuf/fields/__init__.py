"""What a transition is made of: its schema, the roles of its fields, and how values are encoded."""
