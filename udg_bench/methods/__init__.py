"""The method interface, then one file for each method."""
