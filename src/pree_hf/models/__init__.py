"""The only code that knows architectures, devices and chat templates."""
