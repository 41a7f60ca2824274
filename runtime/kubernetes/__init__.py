"""The Kubernetes backend: a Pod for each sandbox, and one exec stream to each Pod."""
