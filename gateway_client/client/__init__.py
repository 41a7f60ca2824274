"""The client of the service. Each call is written once, as a coroutine over `io.Io`."""
