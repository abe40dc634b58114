"""To other dtypes, devices, libraries and files."""
