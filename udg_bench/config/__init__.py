"""Settings, recipes and their inheritance, registries and plugins."""
