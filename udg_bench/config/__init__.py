"""Settings, recipes and their inheritance, the registry and plug-ins."""
