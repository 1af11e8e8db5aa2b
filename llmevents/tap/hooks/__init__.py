"""One module for each HTTP library. Each reports what the application sees to a `Recorder`."""
