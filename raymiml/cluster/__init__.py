"""All use of Ray. Importing this package, `resources` or `connection` does not import Ray."""
