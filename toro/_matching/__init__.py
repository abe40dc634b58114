"""The one matcher behind `expect`, `@checked` and pydantic's fields. It sees only shapes and dtypes."""
