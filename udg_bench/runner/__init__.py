"""From a request to a plan of cached jobs, and from the plan to records."""
