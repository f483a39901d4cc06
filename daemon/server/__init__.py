"""HTTP, TLS, the token and the client."""
