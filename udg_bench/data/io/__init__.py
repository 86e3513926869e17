"""Readers for image folders, CSV files and lists, and the downloader."""
