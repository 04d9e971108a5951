"""Works out, with no need for a failure, how far each service could multiply its calls, and what would stop that."""
