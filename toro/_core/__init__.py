"""What every layer uses: dtypes, devices, errors, index cases and trees."""
